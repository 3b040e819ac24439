"""Which number format a network computes in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from raysegda.config.types import Precision

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` takes bf16 only in hardware: emulated, it is slower than fp32."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast_dtype(like: torch.Tensor) -> torch.dtype | None:
    """None if autocast is off for that tensor's device."""
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@contextmanager
def convolving_in(dtype: torch.dtype) -> Iterator[None]:
    """Unless told otherwise, cuDNN rounds the inputs of fp32 convolutions to TF32's 10 bits."""
    allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = allowed and dtype != torch.float32
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def autocast(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    # No cache: a weight first cast under no_grad would stay cut off from its gradient.
    reduced = dtype != torch.float32
    casting = torch.autocast(device.type, dtype if reduced else None, reduced, cache_enabled=False)
    with casting, convolving_in(dtype):
        yield
