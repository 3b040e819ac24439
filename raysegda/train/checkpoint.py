"""Checkpoints: one atomic safetensors file with the student, every part and the optimiser."""

import logging
from dataclasses import asdict, dataclass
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

FORMAT_VERSION = 2
OPTIMISER = "optimiser."


@dataclass(frozen=True)
class Due:
    """The log line that follows a checkpoint. A run that died in between still writes it."""

    step: int
    metrics: dict[str, float]
    evaluated: bool


def save_checkpoint(learner: Learner, due: Due, run: RunDirectory) -> None:
    step = due.step
    fixed = _frozen_encoder(learner)
    tensors = {key: value for key, value in learner.state_dict().items() if key not in fixed}
    parameters = {name: p for name, p in learner.named_parameters() if name not in fixed}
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
    header = {
        "format_version": FORMAT_VERSION,
        **asdict(due),
        "scaler": learner.scaler.state_dict(),
    }
    write_stored(run.checkpoint_at(step), tensors, header)


def _frozen_encoder(learner: Learner) -> Tensors:
    """It comes from `model.pretrained` or `model.init` again, so no checkpoint holds it."""
    prefixes = "student.encoder.", "parts.teacher.network.encoder."
    frozen = learner.config.model.frozen_encoder
    return {k: v for k, v in learner.state_dict().items() if frozen and k.startswith(prefixes)}


def restore_checkpoint(learner: Learner, run: RunDirectory) -> Due | None:
    """Load the newest whole checkpoint, if there is one."""
    for step in reversed(run.saved_steps()):
        path = run.checkpoint_at(step)
        if content := _read_whole(path):
            check_version(content[0], FORMAT_VERSION, path)
            _load(learner, *content, path)
            # Version 1 wrote the log line first.
            return Due(step, content[0].get("metrics", {}), content[0].get("evaluated", False))
        logging.getLogger(__name__).warning("%s is damaged. Going back further.", path)
    return None


def _read_whole(path: Path) -> tuple[dict[str, Any], Tensors] | None:
    try:
        with on_disk(path) as local:
            header, tensors = read_header(local), read_tensors(local)
    except InputError:
        return None
    newer = header.get("format_version", FORMAT_VERSION) > FORMAT_VERSION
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
    load_exactly(learner, tensors | _frozen_encoder(learner), path)
    if header["scaler"]:
        learner.scaler.load_state_dict(header["scaler"])
