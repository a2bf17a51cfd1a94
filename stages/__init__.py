"""Computes: the model, its checkpoints, the kernels and the stage that runs Steps."""
