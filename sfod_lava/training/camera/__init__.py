"""An event camera simulated on the training device, a batch of windows at a time.

A CUDA graph can capture all of it: shapes are static, and nothing is copied from or to the host. Random numbers come
from torch's global generator. Events are bitmasks (`events/bitmasks.py`) until the last step, so that each effect is
one pass over (N, 2, H, W) small integers.
"""
