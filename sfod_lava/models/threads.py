"""Keep the training kernels' thread count equal to torch's."""

import numba
import torch


def configure_kernel_threads() -> int:
    """Set Numba's thread count to torch's, within Numba's limit, and return it."""
    torch_thread_count = torch.get_num_threads()
    thread_count = min(torch_thread_count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(thread_count)
    # Numba uses the same OpenMP runtime as torch, and raises its thread count when the pool starts.
    if torch.get_num_threads() != torch_thread_count:
        torch.set_num_threads(torch_thread_count)
    return thread_count
