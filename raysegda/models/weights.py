"""Reading weights without running their code, and refusing those that do not fit."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from raysegda.errors import InputError
from raysegda.storage.files import atomic

Tensors = dict[str, Tensor]


def hub_file(repository: str, names: tuple[str, ...]) -> Path:
    """The first of `names` in a Hugging Face repository. A cached copy needs no network."""
    for name in names:
        if isinstance(cached := try_to_load_from_cache(repository, name), str):
            return Path(cached)
    try:
        for name in names[:-1]:
            with suppress(RemoteEntryNotFoundError):
                return Path(hf_hub_download(repository, name))
        return Path(hf_hub_download(repository, names[-1]))
    except Exception as error:  # The client raises HTTP, OS and its own errors.
        raise InputError(
            f"Cannot download {repository} from Hugging Face, so 0 tensors matched: "
            f"{str(error).splitlines()[0]}\nSet model.pretrained to a file of its weights, "
            "or to false to train from random weights."
        ) from error


def read_tensors(path: Path) -> Tensors:
    """A safetensors or PyTorch file's tensors, by dotted name. No pickled code is run."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # Each format and each kind of damage raises something else.
        raise InputError(
            f"Cannot read weights from {path}, so 0 tensors matched: it is missing, truncated, or "
            f"holds objects other than tensors ({type(error).__name__}). Download it again, or "
            "save only its state_dict."
        ) from error
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    return {key.removeprefix("module."): value for key, value in _tensors_in(content)}


def _tensors_in(content: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield name, content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors_in(value, f"{name}.{key}" if name else str(key))


def rename(tensors: Tensors, substitutions: Mapping[str, str]) -> Tensors:
    """Apply each regular expression, in order, to every name."""
    for pattern, replacement in substitutions.items():
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    return tensors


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


def unshared(tensors: Mapping[str, Tensor]) -> Tensors:
    """As safetensors wants them. A user's network may hold one layer under two names."""
    plain, seen = {}, set()
    for key, value in tensors.items():
        value = value.detach().cpu().contiguous()
        memory = value.untyped_storage().data_ptr()
        plain[key] = value.clone() if memory in seen else value
        seen.add(memory)
    return plain


def write_stored(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write one of our own files: safetensors with a JSON header."""
    plain = unshared(tensors)
    header = {**header, "sha256": weights_sha256(plain)}
    with atomic(path) as partial:
        try:
            save_file(plain, partial, {"raysegda": json.dumps(header)})
        except SafetensorError as error:
            number = re.search(r"os error (\d+)", str(error))
            raise OSError(number and int(number[1]), str(error), str(path)) from error


def read_header(path: Path) -> dict[str, Any]:
    """Empty for a safetensors file that is not ours."""
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {}).get("raysegda", "{}"))
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, so 0 tensors matched ({error}). Restore or remove it."
        ) from error


def weights_sha256(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key, value in sorted(tensors.items()):
        digest.update(key.encode())
        digest.update(value.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
