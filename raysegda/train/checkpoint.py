"""Checkpoints: one atomic safetensors file with the student, every part and the optimiser."""

import logging
from pathlib import Path
from typing import Any

import torch

from raysegda.errors import InputError, TrainingError
from raysegda.models.weights import (
    Tensors,
    load_exactly,
    read_header,
    read_tensors,
    weights_sha256,
    write_stored,
)
from raysegda.runs.directory import RunDirectory
from raysegda.storage.files import check_version, on_disk
from raysegda.train.learner import Learner

FORMAT_VERSION = 1
OPTIMISER = "optimiser."


def save_checkpoint(learner: Learner, step: int, run: RunDirectory) -> None:
    tensors = dict(learner.state_dict())
    parameters = dict(learner.named_parameters())
    # One transfer from the device, not one for each tensor.
    largest = torch.stack([parameter.detach().abs().max() for parameter in parameters.values()])
    for (name, parameter), finite in zip(
        parameters.items(), largest.isfinite().tolist(), strict=True
    ):
        if not finite:
            raise TrainingError(
                f"{name} is not finite after step {step}. The last good checkpoint is kept. "
                "Lower optim.lr, or try train.precision=fp32."
            )
        for field, value in learner.optimiser.state.get(parameter, {}).items():
            tensors[f"{OPTIMISER}{name}.{field}"] = value
    header = {"format_version": FORMAT_VERSION, "step": step, "scaler": learner.scaler.state_dict()}
    write_stored(run.checkpoint_at(step), tensors, header)


def restore_checkpoint(learner: Learner, run: RunDirectory) -> int:
    """Load the newest whole checkpoint, if any, and return the number of steps it has taken."""
    for step in reversed(run.saved_steps()):
        path = run.checkpoint_at(step)
        if content := _read_whole(path):
            check_version(content[0], FORMAT_VERSION, path)
            _load(learner, *content, path)
            return step
        logging.getLogger(__name__).warning("%s is damaged. Going back further.", path)
    return 0


def _read_whole(path: Path) -> tuple[dict[str, Any], Tensors] | None:
    try:
        with on_disk(path) as local:
            header, tensors = read_header(local), read_tensors(local)
    except InputError:
        return None
    newer = header.get("format_version", FORMAT_VERSION) != FORMAT_VERSION
    return (header, tensors) if newer or header.get("sha256") == weights_sha256(tensors) else None


def _load(learner: Learner, header: dict[str, Any], tensors: Tensors, path: Path) -> None:
    # A part's store, such as TCR's, is as large as it has grown.
    for name, buffer in learner.named_buffers():
        if name.startswith("parts.") and name in tensors and buffer.shape != tensors[name].shape:
            buffer.resize_(tensors[name].shape)
    parameters = dict(learner.named_parameters())
    for key in [key for key in tensors if key.startswith(OPTIMISER)]:
        name, _, field = key.removeprefix(OPTIMISER).rpartition(".")
        value, parameter = tensors.pop(key), parameters[name]
        # Fused optimisers need their state laid out in memory like the parameter.
        like = value if field == "step" else parameter
        restored = torch.empty_like(like, device=learner.device).copy_(value)
        learner.optimiser.state[parameter][field] = restored
    load_exactly(learner, tensors, path)
    if header["scaler"]:
        learner.scaler.load_state_dict(header["scaler"])
