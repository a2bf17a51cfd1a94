"""A module for each command. What they share is one folder up."""
