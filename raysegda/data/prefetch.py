"""Decoding and encoding on other threads, while the network runs on this one."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def ahead[A, B](function: Callable[[A], B], items: Iterable[A], depth: int) -> Iterator[B]:
    """Like `map`, but up to `depth` items ahead. `Executor.map` would hold them all."""
    with ThreadPoolExecutor(depth) as pool:
        coming: deque[Future[B]] = deque()
        for item in items:
            coming.append(pool.submit(function, item))
            if len(coming) > depth:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


def side_by_side[A, B](function: Callable[[A], B], items: Iterable[A], count: int) -> Iterator[B]:
    """`map` on `count` threads. If that is one, it is this one."""
    return map(function, items) if count == 1 else ahead(function, items, count)
