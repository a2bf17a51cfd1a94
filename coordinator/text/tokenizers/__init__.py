"""Each form that a tokenizer comes in, and its control tokens."""
