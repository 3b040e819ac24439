"""Where a frame's tokens lie, and the cells in which the detail head reads them."""

from collections.abc import Sequence

# Where tokens lie further apart than this, in pixels, the head reads between them too.
MAX_CELL = 32


def cell_size(token_size: int) -> float:
    return token_size / -(-token_size // MAX_CELL)


def grid_of(size: Sequence[int], pitch: float) -> tuple[int, int]:
    """How many tokens or cells cover each side."""
    first, second = (max(1, round(side / float(pitch))) for side in size)
    return first, second
