"""What each Ray Train worker runs: one leg after another, so that it starts only once."""

import errno
import gc
import os
import threading
import traceback
from contextlib import suppress
from functools import partial
from typing import Any

import ray

from raysegda.errors import RaysegdaError
from raysegda.runtime.work_queue import TrainingTask

GPU_READERS = 4
OUT_OF_MEMORY = (
    "A worker ran out of memory, and would again. Set train.recompute=true, lower data.crop or "
    "data.batch, or run fewer trials at once with sweep.concurrent."
)


def work(board: Any, crew: int, threads: int) -> None:
    # Imported here so that Ray's controller, which never trains, starts without torch.
    from raysegda.models import distributed

    busy, leads = threading.Event(), distributed.rank() == 0
    threading.Thread(target=_end_with_board, args=(board, busy), daemon=True).start()
    while True:
        (order,) = distributed.gather([ray.get(board.take.remote(crew))] if leads else [])
        if order == "leave":
            return
        if order == "wait":
            continue
        busy.set()
        try:
            _train(order, threads)
        except Exception as error:
            if explanation := _explained(error):
                ray.get(board.finish.remote(crew, explanation))
            # The other workers may be waiting for this one, so all of them start again.
            if distributed.world_size() > 1 or not isinstance(error, RaysegdaError):
                raise
        else:
            if leads:
                ray.get(board.finish.remote(crew, None))
        busy.clear()
        gc.collect()


def _end_with_board(board: Any, busy: threading.Event) -> None:
    """An interrupted command must not leave workers that train on in its directory."""
    with suppress(Exception):
        ray.get(board.closed.remote())
    busy.wait()
    os._exit(1)


def _train(leg: TrainingTask, threads: int) -> None:
    import cv2
    import torch
    from ray.train.torch import get_device

    from raysegda.runtime.stream import stream
    from raysegda.train.loop import Loop

    torch.set_num_threads(leg.run.experiment().config.train.threads or threads)
    cv2.setNumThreads(0)
    device = get_device()
    readers = GPU_READERS if device.type == "cuda" else 1
    Loop(leg.run, device, partial(stream, readers=readers)).train(leg.until, leg.evaluated)


def _explained(error: Exception) -> str | None:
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
