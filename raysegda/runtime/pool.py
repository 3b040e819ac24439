"""The worker pool: a TorchTrainer for each trial at once, whose workers stay up from run to run."""

import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysegda.errors import TrainingError
from raysegda.runs.directory import RunDirectory
from raysegda.runtime.capacity import Slots
from raysegda.runtime.internals import start_shared_actors, torch_config, torch_trainer
from raysegda.runtime.work_queue import TrainingTask, WorkQueue
from raysegda.runtime.worker import work
from raysegda.storage.files import write_text
from raysegda.storage.retry import WAITS

QUIET_SECONDS, LEAVING_SECONDS = 4, 20


@dataclass(frozen=True)
class WorkerPool:
    """A handle that works from any process of the cluster."""

    queue: Any

    def train(self, task: TrainingTask) -> None:
        """A failure is also written to the run's error.txt."""
        for _ in self.follow(task):
            pass

    def follow(self, task: TrainingTask) -> Iterator[int]:
        """Train, and yield the step of each evaluation on the way. The workers wait meanwhile."""
        ticket = uuid4().hex
        while isinstance(event := ray.get(self.queue.advance.remote(ticket, task)), int):
            yield event
        if event is not None:
            with suppress(OSError):  # The failure may be a full disk.
                write_text(task.run.error, event)
            raise TrainingError(event)

    def cancel(self, run: RunDirectory) -> None:
        """End the run's task, as a success, at the evaluation where it waits or at its next."""
        self.queue.cancel.remote(run)

    def need(self, groups: int) -> None:
        """Idle worker groups beyond this number leave, and give their resources back."""
        self.queue.need.remote(groups)


@contextmanager
def worker_pool(slots: Slots) -> Iterator[WorkerPool]:
    # Beside the driver, so that it outlives any other node.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ray.remote(WorkQueue).options(num_cpus=0, scheduling_strategy=here)
    queue: Any = actor.remote(slots.trials)
    start_shared_actors()
    # A run resumes from its own files, so Ray Train's are scratch.
    with tempfile.TemporaryDirectory(prefix="raysegda-", ignore_cleanup_errors=True) as scratch:
        trainers = [_trainer(queue, group, slots, scratch) for group in range(slots.trials)]
        threads = [
            threading.Thread(target=_fit, args=(queue, *numbered), daemon=True)
            for numbered in enumerate(trainers)
        ]
        try:
            for thread in threads:
                thread.start()
            yield WorkerPool(queue)
        finally:
            queue.close.remote()
            if not _joined(threads, QUIET_SECONDS):
                WAITS.warning("Waiting for the workers to end.")
                _joined(threads, LEAVING_SECONDS)


def _joined(threads: list[threading.Thread], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(deadline - time.monotonic(), 0))
    return not any(thread.is_alive() for thread in threads)


def _trainer(queue: Any, group: int, slots: Slots, scratch: str) -> Any:
    from ray import train

    # The final evaluation takes two threads. With one core to its name, they must not spin.
    variables = {"OMP_WAIT_POLICY": "PASSIVE"} if slots.threads == 1 else {}
    return torch_trainer(
        lambda error: ray.get(queue.may_restart.remote(group, error)),
        partial(work, queue, group, slots.threads),
        torch_config=torch_config(slots.workers),
        scaling_config=train.ScalingConfig(
            num_workers=slots.workers,
            use_gpu=slots.gpus > 0,
            resources_per_worker={"CPU": slots.cpus, "GPU": slots.gpus},
        ),
        run_config=train.RunConfig(  # type: ignore[call-arg]  # mypy sees Train V1's class
            name=f"group-{group}",
            storage_path=scratch,
            worker_runtime_env={"env_vars": variables},
            # A limit here would count over the whole sweep. The queue has one for each task.
            failure_config=train.FailureConfig(max_failures=-1),
        ),
    )


def _fit(queue: Any, group: int, trainer: Any) -> None:
    reason = "All of them have left."
    try:
        trainer.fit()
    except Exception as error:
        reason = str(error).strip()
    queue.ended.remote(group, reason)
