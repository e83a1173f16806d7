"""Files as a change source: listing them, reading their lines, and remembering what was read."""
