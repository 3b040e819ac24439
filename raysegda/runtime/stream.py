"""Ray Data streams that follow the sample plan."""

import gc
from collections.abc import Iterator, Sequence
from functools import lru_cache

import cv2
import numpy as np
import ray.data

from raysegda.config.schema import Config
from raysegda.data.plan import Batch, SamplePlan

# Each block costs Ray Data about 20 ms, and planning it 1.5 ms before the first batch arrives.
BLOCK_BYTES = 8 * 2**20
MAX_BLOCK_STEPS = 16
WINDOW_BLOCKS = 256
# With at most this much made and waiting, memory does not grow with the run or the dataset.
BUFFER_BLOCKS = 6


def stream(config: Config, steps: range, groups: Sequence[int], readers: int) -> Iterator[Batch]:
    """The batch of each step, in order. Any step can come first: none before it is read."""
    width, height = config.data.crop
    step_bytes = 8 * width * height * config.data.batch * len(groups)
    block_steps = min(max(BLOCK_BYTES // step_bytes, 1), MAX_BLOCK_STEPS)
    _configure(BUFFER_BLOCKS * block_steps * step_bytes)
    blocks = [steps[first : first + block_steps] for first in range(0, len(steps), block_steps)]
    for first in range(0, len(blocks), WINDOW_BLOCKS):
        window = blocks[first : first + WINDOW_BLOCKS]
        plan = [{"start": block.start, "stop": block.stop} for block in window]
        dataset = ray.data.from_items(plan, override_num_blocks=len(plan)).map_batches(
            _read_block,
            fn_args=(config.model_dump_json(), list(groups)),
            batch_size=None,
            # Readers reserve no CPU: with every CPU reserved by workers they would never start.
            num_cpus=0,
            compute=ray.data.TaskPoolStrategy(size=readers),
        )
        for block in dataset.iter_batches(batch_size=None, prefetch_batches=1):
            for row in zip(*block.values(), strict=True):
                yield dict(zip(block, row, strict=True))
        # Blocks are freed only once their dataset is collected.
        del dataset
        gc.collect()


def _configure(buffer_bytes: int) -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=buffer_bytes
    )


@lru_cache(maxsize=8)
def _plan(config_json: str) -> SamplePlan:
    cv2.setNumThreads(0)
    return SamplePlan(Config.model_validate_json(config_json))


def _read_block(block: dict[str, np.ndarray], config_json: str, groups: list[int]) -> Batch:
    """A row per step."""
    ranges = zip(block["start"], block["stop"], strict=True)
    batches = [_plan(config_json).batch(s, groups) for a, b in ranges for s in range(a, b)]
    return {key: np.stack([batch[key] for batch in batches]) for key in batches[0]}
