"""Places and connects: where stages run, and how a Step gets from one to the next."""
