"""GGUF files: the header, their names for settings and tensors, and a model's several parts."""
