"""What `stageline head` and `stageline join` run: one node of Ray, with its token and ports."""
