"""Weights on the device, and the products with them."""
