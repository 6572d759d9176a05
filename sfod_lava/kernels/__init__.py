"""The execution plan, and the CPU (Numba) and GPU (Triton) kernels that run it for inference and training."""
