"""int8 kernels for the CPU, compiled by Numba. They use neither torch nor OpenMP, so they survive a fork."""
