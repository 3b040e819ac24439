"""Checkpoints: one atomic safetensors file with the student, every part and the optimiser."""

from pathlib import Path

import torch

from raysegda.engine.learner import Learner
from raysegda.errors import TrainingError
from raysegda.files import check_version
from raysegda.models.weights import load_exactly, read_header, read_tensors, write_stored

FORMAT_VERSION = 1
OPTIMISER = "optimiser."


def list_checkpoints(directory: Path) -> list[Path]:
    return sorted(directory.glob("step-*.safetensors"))


def save_checkpoint(learner: Learner, step: int, directory: Path) -> None:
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
    write_stored(directory / f"step-{step:09d}.safetensors", tensors, header)


def prune_checkpoints(directory: Path, keep: int) -> None:
    """Also removes what a killed worker left half-written."""
    for path in [*list_checkpoints(directory)[:-keep], *directory.glob(".*")]:
        path.unlink()


def restore_checkpoint(learner: Learner, directory: Path) -> int:
    """Load the newest checkpoint, if any, and return the number of steps it has taken."""
    checkpoints = list_checkpoints(directory)
    if not checkpoints:
        return 0
    header = read_header(checkpoints[-1])
    check_version(header, FORMAT_VERSION, checkpoints[-1])
    tensors = read_tensors(checkpoints[-1])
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
    load_exactly(learner, tensors, checkpoints[-1])
    if header["scaler"]:
        learner.scaler.load_state_dict(header["scaler"])
    return header["step"]
