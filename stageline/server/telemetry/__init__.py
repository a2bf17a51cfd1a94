"""What the server shows about itself."""
