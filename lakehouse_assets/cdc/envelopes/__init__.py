"""Message formats: each turns the messages of a file or a topic into changes."""
