"""Plain torch on any device: the readable definition of each operation, and the fallback."""
