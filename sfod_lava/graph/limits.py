"""Upper bounds on the size of a network. For scale, SFOD-R has 250 nodes, 10 M neurons and 12 M weights."""

from sfod_lava.errors import GraphError

MAX_NODES = 10_000
MAX_CONNECTIONS = 200_000  # producer-to-layer connections, after concatenations and sums are resolved
MAX_MERGE_DEPTH = 200  # nested concatenations and sums
MAX_DIMENSION = 1 << 14  # a height or width; also a kernel size, stride, padding or dilation
MAX_CHANNELS = MAX_PIXELS = 1 << 22
MAX_NEURONS = 1 << 29
MAX_WEIGHTS = 1 << 28
MAX_STEPS = 1 << 24


def check_limit(quantity: str, count: int, limit: int) -> None:
    """Raise GraphError if `count` exceeds `limit`. `quantity` names what was counted."""
    if count > limit:
        raise GraphError(f"too large: {quantity} would be {count:,}, past the limit of {limit:,}")


def check_shape(shape: tuple[int, ...]) -> None:
    """Raise GraphError unless `shape` is a positive (C, H, W) within the limits."""
    if len(shape) != 3 or min(shape) < 1:
        raise GraphError(f"shape {shape} is not a positive (C, H, W)")
    channels, height, width = map(int, shape)
    check_limit("a layer's channels", channels, MAX_CHANNELS)
    check_limit("a layer's height or width", max(height, width), MAX_DIMENSION)
    check_limit("a layer's pixels", height * width, MAX_PIXELS)
    check_limit("a layer's neurons", channels * height * width, MAX_NEURONS)
