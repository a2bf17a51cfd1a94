"""Drafts: where guesses come from, how good they are, and which of them to send."""
