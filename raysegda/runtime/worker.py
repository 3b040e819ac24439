"""What each Ray Train worker runs: one training task after another, so that it starts only once."""

import errno
import gc
import os
import threading
import traceback
from contextlib import suppress
from functools import partial
from typing import Any

import ray

from raysegda.errors import InputError, RaysegdaError
from raysegda.runtime.output import waits_to
from raysegda.runtime.work_queue import OUT_OF_MEMORY, TrainingTask

GPU_READERS = 4


def work(queue: Any, group: int, threads: int) -> None:
    # Imported here so that Ray's controller, which never trains, starts without torch.
    from raysegda.models import distributed
    from raysegda.train import loop  # noqa: F401

    # The modules stay for good, so the collection after each task need not look at them.
    gc.freeze()
    busy = threading.Event()
    threading.Thread(target=_end_with_queue, args=(queue, busy), daemon=True).start()
    while (task := _ask(queue.take, group)) != "leave":
        busy.set()
        try:
            with waits_to(queue.tell.remote):
                _train(task, threads, partial(_ask, queue.evaluated, group))
        except Exception as error:
            if explanation := explained(error):
                ray.get(queue.finish.remote(group, explanation))
            # The other workers may be waiting for this one, so all of them start again.
            if distributed.world_size() > 1 or not isinstance(error, RaysegdaError):
                raise
        else:
            if distributed.rank() == 0:
                ray.get(queue.finish.remote(group, None))
        busy.clear()
        gc.collect()


def _ask(method: Any, *arguments: int) -> Any:
    """Rank 0 asks the queue, and every worker gets the answer."""
    from raysegda.models.distributed import gather, rank

    answer = "wait"
    while answer == "wait":
        (answer,) = gather([ray.get(method.remote(*arguments))] if rank() == 0 else [])
    return answer


def _end_with_queue(queue: Any, busy: threading.Event) -> None:
    """An interrupted command must not leave workers that train on in its directory."""
    with suppress(Exception):
        ray.get(queue.closed.remote())
    busy.wait()
    os._exit(1)


def _train(task: TrainingTask, threads: int, proceed: Any) -> None:
    import cv2
    import torch
    from ray.train.torch import get_device

    from raysegda.models.devices import gpu_problem
    from raysegda.runtime.stream import stream
    from raysegda.train.loop import Loop

    torch.set_num_threads(task.run.experiment().config.train.threads or threads)
    cv2.setNumThreads(0)
    if (on_gpu := bool(ray.get_gpu_ids())) and (problem := gpu_problem()):
        raise InputError(f"A worker cannot use its GPU: {problem}\nOr set train.device=cpu.")
    device, readers = (get_device(), GPU_READERS) if on_gpu else (torch.device("cpu"), 1)
    loop = Loop(task.run, device, partial(stream, readers=readers))
    loop.train(task.until, task.evaluated, proceed)


def explained(error: Exception) -> str | None:
    """None for what another try may cure, such as a lost peer, reader or connection."""
    import torch

    exhausted = torch.OutOfMemoryError | MemoryError | ray.exceptions.OutOfMemoryError
    if isinstance(error, exhausted) or "can't allocate memory" in str(error):
        return OUT_OF_MEMORY
    if isinstance(error, RaysegdaError):
        return str(getattr(error, "cause", error))
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full ({error}). Free some space, and repeat the command to continue."
    # Gloo reports a lost peer as a plain RuntimeError.
    maybe_a_peer = isinstance(error, RuntimeError) and torch.distributed.is_initialized()
    if maybe_a_peer or isinstance(
        error, OSError | torch.AcceleratorError | ray.exceptions.RayError
    ):
        return None
    return "".join(traceback.format_exception(error)).strip()
