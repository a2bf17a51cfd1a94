"""Triton, cuBLAS and CUDA graphs: the default on an NVIDIA GPU."""
