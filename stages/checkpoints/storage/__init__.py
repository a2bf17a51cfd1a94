"""Where a model's bytes are: a folder, the Hub, or a node's cache. And how a file is known."""
