"""Copies to the device that do not wait for it."""

import numpy as np
import torch
from torch import Tensor


def sent(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    host = torch.as_tensor(values)
    # Only from pinned memory does the copy not wait for the GPU.
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
