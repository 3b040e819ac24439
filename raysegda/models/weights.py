"""Reading weights without running their code, and refusing those that do not fit."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from raysegda.errors import InputError
from raysegda.files import atomic, check_version

Tensors = dict[str, Tensor]


def hub_file(repository: str, names: tuple[str, ...]) -> Path:
    """The first of `names` in a Hugging Face repository. A cached copy needs no network."""
    for name in names:
        if isinstance(cached := try_to_load_from_cache(repository, name), str):
            return Path(cached)
    failures = []
    for name in names:
        try:
            return Path(hf_hub_download(repository, name))
        except Exception as error:  # The client raises HTTP, OS and its own errors.
            failures.append(error)
    raise InputError(
        f"Cannot download {repository} from Hugging Face, so 0 tensors matched: "
        f"{str(failures[0]).splitlines()[0]}\nSet model.pretrained to a file of its weights, "
        "or to false to train from random weights."
    )


def load_exactly(module: nn.Module, tensors: Mapping[str, Tensor], origin: object) -> None:
    expected = module.state_dict()
    # Counters that older checkpoints lack and that no layer here reads.
    optional = {key: value for key, value in expected.items() if key.endswith("batches_tracked")}
    given = optional | dict(tensors)
    misfits = [f"{key} is missing" for key in expected if key not in given]
    misfits += [
        f"{key} is {list(given[key].shape)}, not {list(value.shape)}"
        for key, value in expected.items()
        if key in given and given[key].shape != value.shape
    ]
    matched = len(expected) - len(optional) - len(misfits)
    misfits += [
        f"{key} is not in the network"
        for key in given
        if key not in expected and not key.endswith("batches_tracked")
    ]
    if misfits:
        raise InputError(
            f"{origin} does not fit: {matched} of {len(expected) - len(optional)} tensors matched "
            f"({'; '.join(misfits[:3])}). Check the model settings and the classes against it."
        )
    module.load_state_dict({key: given[key] for key in expected})


def write_stored(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write one of our own files: safetensors with a JSON header."""
    plain = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
    with atomic(path) as partial:
        save_file(plain, partial, {"raysegda": json.dumps(header)})


def read_stored(path: Path, version: int) -> tuple[Tensors, dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("raysegda", "{}"))
            check_version(header, version, path)
            return {key: file.get_tensor(key) for key in file.keys()}, header  # noqa: SIM118
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, so 0 tensors matched ({error}). Restore or remove it."
        ) from error


def weights_sha256(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for key, value in sorted(module.state_dict().items()):
        digest.update(key.encode())
        digest.update(value.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()
