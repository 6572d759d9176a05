"""The constants by which batch norm is folded into Loihi's integers, in torch and in the GPU kernels."""

from sfod_lava.graph.nodes import STATE_LIMIT, STATE_SHIFT

MAX_THRESHOLD = 4095  # above this, unmodified SLAYER fires at a voltage where Lava does not
VOLTAGE_BUDGET = 0.95 * (STATE_LIMIT >> STATE_SHIFT)  # the remaining 5 % is a margin for rounding
VARIANCE_FLOOR = 0.01  # without it, a silent channel's gain would use the entire weight range
MOMENTUM = 0.1  # of batch norm's running statistics
