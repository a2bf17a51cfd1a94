"""What each route's requests and replies look like."""
