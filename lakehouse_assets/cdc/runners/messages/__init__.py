"""Running the sync of files, topics or a source of the user's own, one batch of messages at a time."""
