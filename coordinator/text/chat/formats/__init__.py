"""How each family writes reasoning and tool calls: reading them, and a grammar for them."""
