"""A multi-token head: one more layer, with which the last stage guesses the tokens to come."""
