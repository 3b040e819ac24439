"""What is asked of a node, in a process on it."""

import platform
import shutil
import subprocess
import tempfile
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import joblib
import torch

from raysegda.config.experiment import Experiment
from raysegda.doctor.findings import Check
from raysegda.models.devices import gpu_problem
from raysegda.models.precision import compute_dtype
from raysegda.runtime.node_preflight import node_problems
from raysegda.storage.cache import MIN_FREE_BYTES, cache_root
from raysegda.train.agreement import against_cpu, difference
from raysegda.train.measuring import Measurement, measure, memory_bytes


def facts() -> dict[str, Any]:
    found: dict[str, Any] = {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{package: version(package) for package in ("timm", "ray", "mlflow", "numpy")},
        "cores": joblib.cpu_count(),
        "cpu_kernels": torch.backends.cpu.get_cpu_capability(),
        "cpu_bf16": compute_dtype("auto", torch.device("cpu")) == torch.bfloat16,
        "memory_gb": round(memory_bytes() / 1e9, 1),
        "wheel_cuda": torch.version.cuda,
        "driver": _driver(),
    }
    if torch.cuda.is_available():
        found |= {
            "gpu": torch.cuda.get_device_name(),
            "compute_capability": ".".join(map(str, torch.cuda.get_device_capability())),
            "wheel_kernels": torch.cuda.get_arch_list(),
        }
    return found


def _driver() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
        return answer.stdout.partition("\n")[0]
    return None


def check_device(has_gpu: bool, on_gpu: bool, asked: str) -> Check:
    """`has_gpu` is Ray's word, and `on_gpu` whether a run would take it. `asked` is the setting."""
    if not has_gpu:
        return Check("device", "ok", "Ray finds no GPU here. If there is one, install its driver.")
    if asked == "cpu":
        return Check("device", "ok", "train.device is cpu, so the GPU stays unused.")
    if problem := gpu_problem():
        return Check("device", "failed" if on_gpu else "warning", f"The GPU is unusable: {problem}")
    return Check("device", "ok", f"torch can use the {torch.cuda.get_device_name()}.")


def check_storage(files: list[str], code: str) -> list[Check]:
    problems = [f"This node {problem}" for problem in node_problems(files, code)]
    detail = " ".join(problems) or "It has the same raysegda, and sees the data and models."
    return [Check("files", "failed" if problems else "ok", detail), _check_cache()]


def _check_cache() -> Check:
    root, remedy = cache_root(), "so frames are decoded anew each time. Set RAYSEGDA_CACHE."
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return Check("cache", "warning", f"{root} cannot be written ({error.strerror}), {remedy}")
    free = shutil.disk_usage(root).free
    room = f"{root} has {free / 1e9:.0f} GB free"
    if free < MIN_FREE_BYTES:
        return Check("cache", "warning", f"{room}, too little to cache, {remedy}")
    return Check("cache", "ok", f"{room}.")


def gap_to_cpu(experiment: Experiment, on_gpu: bool) -> tuple[float, str]:
    torch.set_num_threads(joblib.cpu_count())
    return difference(*against_cpu(experiment, torch.device("cuda:0" if on_gpu else "cpu")))


def measure_compiled(*arguments: Any) -> Measurement:
    """With eager's random draws, so that the losses compare."""
    from torch._inductor import config

    with config.patch(fallback_random=True):
        return measure(*arguments)
