"""What a model is: its spec, its tensors and the one decoder that runs them."""
