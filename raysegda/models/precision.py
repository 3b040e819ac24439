"""Which number format a network computes in."""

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


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # No cache: a weight first cast under no_grad would stay cut off from its gradient.
    reduced = dtype != torch.float32
    return torch.autocast(device.type, dtype if reduced else None, reduced, cache_enabled=False)
