"""Holds replies to grammars. llguidance runs only in child processes, one for each grammar."""
