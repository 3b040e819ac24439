"""Ray Data streams that follow the sample plan.

The plan is read a window at a time, the next while this one is trained on. One long dataset would
not do: under back-pressure Ray Data's scheduling thread spins, and takes the GIL from the step.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import ray.data

from raysegda.data.plan import Batch, SamplePlan

# A block costs Ray Data about 20 ms, and a window about 100 ms.
BLOCK_BYTES, BLOCK_STEPS = 32 * 2**20, 64
# A worker holds two windows, however long the run and however large the dataset.
WINDOW_BLOCKS, WINDOW_STEPS = 8, 128
# The worker reads these itself, so that it need not wait for Ray Data to start.
FIRST_STEPS = 16


def ordered_and_quiet() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_options.preserve_order = True


def stream(plan: SamplePlan, steps: range, groups: Sequence[int], readers: int) -> Iterator[Batch]:
    """The batch of each step, in order. Any step can come first: none before it is read."""
    ordered_and_quiet()
    node = ray.get_runtime_context().get_node_id()
    config = plan.config

    def read(window: list[range]) -> list[Batch]:
        rows = [{"start": block.start, "stop": block.stop} for block in window]
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
            _read_block,  # type: ignore[arg-type]  # Ray's type leaves out fn_args
            fn_args=(plan, list(groups)),
            batch_size=None,
            # Readers reserve no CPU: with every CPU reserved by workers they would never start.
            num_cpus=0,
            # On the worker's own node, which has the frames in its cache.
            label_selector={"ray.io/node-id": node},
            compute=ray.data.TaskPoolStrategy(size=min(readers, len(rows))),
        )
        # Copies, because Ray frees a block only when a cycle around its dataset is collected.
        return [
            {key: crops.copy() for key, crops in zip(block, row, strict=True)}
            for block in dataset.iter_batches(batch_size=None, prefetch_batches=0)
            for row in zip(*block.values(), strict=True)
        ]

    pixels = math.prod(config.data.crop) + math.prod(config.data.teacher_crop)
    step_bytes = plan.pixel_bytes * pixels * config.data.batch * len(groups)
    block_steps = min(max(BLOCK_BYTES // step_bytes, 1), BLOCK_STEPS)
    most_blocks = min(max(WINDOW_STEPS // block_steps, readers), WINDOW_BLOCKS)
    first = steps[: min(block_steps, FIRST_STEPS)]
    with ThreadPoolExecutor(1) as background:
        ready: Iterable[Batch] = (plan.batch(step, groups) for step in first)
        for window in windows(steps[len(first) :], block_steps, most_blocks):
            coming = background.submit(read, window)
            yield from ready
            ready = coming.result()
        yield from ready


def windows(steps: range, block_steps: int, most_blocks: int) -> Iterator[list[range]]:
    """Blocks of steps. The first windows are short, so that training starts soon."""
    size = 1
    while steps:
        window, steps = steps[: size * block_steps], steps[size * block_steps :]
        yield [window[first : first + block_steps] for first in range(0, len(window), block_steps)]
        size = min(2 * size, most_blocks)


def _read_block(block: dict[str, np.ndarray], plan: SamplePlan, groups: list[int]) -> Batch:
    """A row per step."""
    cv2.setNumThreads(0)
    ranges = zip(block["start"], block["stop"], strict=True)
    batches = [plan.batch(s, groups) for a, b in ranges for s in range(a, b)]
    return {key: np.stack([batch[key] for batch in batches]) for key in batches[0]}
