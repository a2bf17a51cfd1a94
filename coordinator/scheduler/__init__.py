"""What goes into each Step, and which memory each request holds."""
