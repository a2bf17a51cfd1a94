"""The ways in which a layer mixes tokens. Each package has a mixer and its own operations."""
