"""The decoder's operations, and their implementations."""
