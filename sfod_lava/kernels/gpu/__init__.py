"""Triton kernels for NVIDIA GPUs, shared by inference and training."""
