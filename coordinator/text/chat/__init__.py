"""From a conversation to a prompt, and the formats of replies."""
