"""Overlap reading and encoding with computation."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch_map[Key, Value](load_value: Callable[[Key], Value], keys: Iterable[Key]) -> Iterator[Value]:
    """Yield `load_value(key)` for each of `keys`, computing the next value in a background thread."""
    with ThreadPoolExecutor(1) as pool:
        futures = []
        for key in keys:
            futures.append(pool.submit(load_value, key))
            if len(futures) > 1:
                yield futures.pop(0).result()
        yield from (future.result() for future in futures)
