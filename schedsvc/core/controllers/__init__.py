"""The work that the service does by itself, a file each."""
