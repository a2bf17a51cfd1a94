"""Hugging Face checkpoints: safetensors files, their names for tensors, and quantised forms."""
