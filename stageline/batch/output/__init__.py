"""A job's output, and how it is resumed."""
