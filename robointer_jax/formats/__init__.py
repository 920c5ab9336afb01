"""Where annotations are read from and written to."""
