"""Weight types, and views of tensors in files. Readers and kernels share them."""
