"""KV on the move: the hand-off from a prefill side, and saved prefixes."""
