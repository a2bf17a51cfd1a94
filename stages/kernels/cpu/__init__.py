"""The exact kernels for CPUs: a small C library, driven through plain pointers. No torch."""
