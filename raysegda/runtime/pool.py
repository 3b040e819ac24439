"""The worker pool: TorchTrainers that stay up from run to run, and restart if lost."""

import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysegda.errors import TrainingError
from raysegda.runtime.capacity import Slots
from raysegda.runtime.work_queue import TrainingTask, WorkQueue
from raysegda.runtime.worker import OUT_OF_MEMORY, work
from raysegda.storage.files import write_text

LEAVING_SECONDS = 20


@dataclass(frozen=True)
class WorkerPool:
    """A handle that works from any process of the cluster."""

    board: Any

    def train(self, leg: TrainingTask) -> None:
        """A failure is also written to the run's error.txt."""
        if error := ray.get(self.board.run.remote(leg)):
            with suppress(OSError):  # The failure may be a full disk.
                write_text(leg.run.error, error)
            raise TrainingError(error)

    def need(self, count: int) -> None:
        self.board.need.remote(count)


@contextmanager
def worker_pool(slots: Slots) -> Iterator[WorkerPool]:
    # Beside the driver, so that losing any other node does not lose the board.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    board: Any = (
        ray.remote(WorkQueue).options(num_cpus=0, scheduling_strategy=here).remote(slots.trials)
    )
    closing = threading.Event()
    keepers = [
        threading.Thread(target=_keep, args=(board, crew, slots, closing), daemon=True)
        for crew in range(slots.trials)
    ]
    for keeper in keepers:
        keeper.start()
    try:
        yield WorkerPool(board)
    finally:
        closing.set()
        board.close.remote()
        deadline = time.monotonic() + LEAVING_SECONDS
        for keeper in keepers:
            keeper.join(max(deadline - time.monotonic(), 0))


def _keep(board: Any, crew: int, slots: Slots, closing: threading.Event) -> None:
    while not closing.is_set():
        try:
            _fit(board, crew, slots)
            return
        except Exception as error:
            if closing.is_set():
                return
            logging.getLogger(__name__).exception("Lost a crew of workers")
            starved = "running low on memory" in str(error)  # Ray's monitor has killed one.
            reason = OUT_OF_MEMORY if starved else str(error).strip()
            if not ray.get(board.lost.remote(crew, reason, starved)):
                return


def _fit(board: Any, crew: int, slots: Slots) -> None:
    import ray.train

    from raysegda.runtime.backend import Trainer, torch_config

    # The final evaluation takes two threads. With one core to its name, they must not spin.
    environment = {"OMP_WAIT_POLICY": "PASSIVE"} if slots.threads == 1 else {}
    # A run resumes from its own files, so Ray Train's are scratch.
    with tempfile.TemporaryDirectory(prefix="raysegda-", ignore_cleanup_errors=True) as scratch:
        Trainer(
            partial(work, board, crew, slots.threads),
            torch_config=torch_config(slots.workers),
            scaling_config=ray.train.ScalingConfig(
                num_workers=slots.workers,
                use_gpu=slots.gpus > 0,
                # Less than it uses, which leaves room for Tune's trials.
                resources_per_worker={"CPU": slots.threads - 1 or 0.5, "GPU": slots.gpus},
            ),
            run_config=ray.train.RunConfig(  # type: ignore[call-arg]  # mypy sees Train V1's class
                storage_path=scratch, worker_runtime_env={"env_vars": environment}
            ),
        ).fit()
