"""Running the loop on Ray Train's workers."""

import shutil
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import ray.train

from raysegda.engine.run_directory import RunDirectory
from raysegda.errors import RaysegdaError, TrainingError
from raysegda.files import write_text
from raysegda.runtime.cluster import Slots

if TYPE_CHECKING:
    from raysegda.engine.loop import Judge

GPU_READERS = 4


def fit(
    run: RunDirectory, slots: Slots, judge: "Judge | None" = None, callbacks: Sequence[Any] = ()
) -> None:
    """Train until the run is finished or stopped. A failure is also written to its error.txt."""
    from raysegda.runtime.backend import Trainer, torch_config

    train = run.experiment().config.train
    scratch = run.path / ".ray"
    threads = train.threads or slots.threads
    # The final evaluation takes two threads. With one core to its name, they must not spin.
    environment = {"OMP_WAIT_POLICY": "PASSIVE"} if threads == 1 else {}
    trainer = Trainer(
        partial(_work, run, threads, judge),
        torch_config=torch_config(train.workers),
        scaling_config=ray.train.ScalingConfig(
            num_workers=train.workers,
            use_gpu=slots.gpus > 0,
            # Less than it uses, which leaves room for the trials' drivers.
            resources_per_worker={"CPU": slots.threads - 1 or 0.5, "GPU": slots.gpus},
        ),
        run_config=ray.train.RunConfig(  # type: ignore[call-arg]  # mypy sees Train V1's class
            storage_path=str(scratch),
            callbacks=list(callbacks),
            worker_runtime_env={"env_vars": environment},
        ),
    )
    try:
        with _plain_interrupt():
            trainer.fit()
    except ray.train.TrainingFailedError as error:
        if not run.error.exists():
            write_text(run.error, str(error).strip())
        raise TrainingError(run.error.read_text(encoding="utf-8")) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _plain_interrupt() -> Iterator[None]:
    """Ray Train answers Ctrl-C by exiting with status 0, and leaves its handler in place."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as exit_:
        raise KeyboardInterrupt from exit_
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def _work(run: RunDirectory, threads: int, judge: "Judge | None") -> None:
    # Imported here so that Ray's controller, which never trains, starts without them.
    import cv2
    import torch
    from ray.train.torch import get_device

    from raysegda.engine.loop import Loop
    from raysegda.runtime.stream import stream

    torch.set_num_threads(threads)
    cv2.setNumThreads(0)
    device = get_device()
    readers = GPU_READERS if device.type == "cuda" else 1
    try:
        Loop(run, device, partial(stream, readers=readers), judge).train()
    except RaysegdaError as error:
        if ray.train.get_context().get_world_rank() == 0:
            write_text(run.error, str(error))
        raise
