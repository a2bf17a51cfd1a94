"""Several replicas behind the server's APIs, with streams that move between them."""
