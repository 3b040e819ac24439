"""Whether torch can compute on this machine's GPU, and what to do if it cannot."""

import re
from collections.abc import Sequence

import torch

WHEELS = "https://download.pytorch.org/whl"
# The last CUDA 12 build has kernels for these compute capabilities. CUDA 13's begin at 7.5.
OLD_WHEEL, OLD_CARDS, NEW_WHEEL = "cu126", range(50, 91), "cu130"


def gpu_problem() -> str | None:
    """None if it can."""
    if not torch.cuda.is_available():
        if torch.backends.mps.is_available():
            return "Apple's GPUs are not supported. A Mac trains on its CPU."
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} is built without CUDA. {_install(NEW_WHEEL)}"
        advice = f"torch finds no driver for CUDA {torch.version.cuda}. Update the GPU's driver."
        on_old_wheel = str(torch.version.cuda).startswith("12.")
        return advice if on_old_wheel else f"{advice} Or keep one for CUDA 12: {_pip(OLD_WHEEL)}"
    for index in range(torch.cuda.device_count() if torch.version.cuda else 0):
        major, minor = torch.cuda.get_device_capability(index)
        if has_kernels(card := 10 * major + minor, torch.cuda.get_arch_list()):
            continue
        problem = (
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}"
            f", of compute capability {major}.{minor}."
        )
        if card < OLD_CARDS.start:
            return f"{problem} No build of it supports so old a card."
        return f"{problem} {_install(OLD_WHEEL if card in OLD_CARDS else NEW_WHEEL)}"
    return None


def has_kernels(card: int, builds: Sequence[str]) -> bool:
    """A binary (sm_) runs on later cards of its generation, and PTX (compute_) on all later."""
    found = (re.match(r"(sm|compute)_(\d+)", build) for build in builds)
    return any(
        int(m[2]) <= card and (m[1] == "compute" or int(m[2]) // 10 == card // 10)
        for m in found
        if m
    )


def best_device() -> torch.device:
    return torch.device("cpu" if gpu_problem() else "cuda")


def _install(wheel: str) -> str:
    return f"Install a build that suits the GPU: {_pip(wheel)}"


def _pip(wheel: str) -> str:
    return f"pip install --force-reinstall torch torchvision --index-url {WHEELS}/{wheel}"
