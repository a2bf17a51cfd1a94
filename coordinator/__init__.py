"""Decides: which layers go where, which tokens go into each Step, and when a request ends."""
