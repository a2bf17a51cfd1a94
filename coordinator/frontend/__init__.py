"""Prompts in, text out. All of it runs outside the engine's core."""
