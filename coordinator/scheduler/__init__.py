"""What goes into each Step, and which KV each request holds."""
