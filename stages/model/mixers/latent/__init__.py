"""Latent attention, and DeepSeek V4's form of it with compressed entries."""
