"""Where another library's model lies, and what its card says. Needs no torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from raysegda.config.loading import read_yaml, unknown_keys, validate
from raysegda.config.types import Positive, Section, Size
from raysegda.errors import InputError, refuse
from raysegda.storage.cache import fetched
from raysegda.storage.files import MODEL_FILE
from raysegda.storage.paths import locate

CARD_FILE, CONFIG_FILE = "raysegda.yaml", "config.json"
INDEX_SUFFIX = ".index.json"  # of a list of the files that large weights are split into
WEIGHT_FILES = tuple(
    name + suffix for name in (MODEL_FILE, "pytorch_model.bin") for suffix in ("", INDEX_SUFFIX)
)
HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
FACTORY_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


class Card(Section):
    """What a model's own files do not say. docs/your-model.md explains each key."""

    model: str | None = None
    factory: str | None = None
    weights: str | None = None
    classes: list[str] | str | None = None
    mean: Annotated[list[float], Field(min_length=1)] | None = None
    std: Annotated[list[Positive], Field(min_length=1)] | None = None
    bgr: bool = False
    size: Size | None = None
    window: Size | None = None
    output: Literal["logits", "probabilities"] | None = None


@dataclass(frozen=True)
class Found:
    place: Path | str  # a folder, or a name on the Hugging Face Hub
    card: Card
    card_file: Path | None  # where the card is, or belongs

    def file(self, name: str) -> Path | None:
        """One of the model's own files."""
        if isinstance(self.place, str):
            return _hub_file(self.place, name)
        return fetched(self.place / name) if (self.place / name).is_file() else None

    def named(self, key: str) -> Path:
        """The file that this key of the card names."""
        assert self.card_file is not None
        path = _beside(self.card_file, getattr(self.card, key))
        if not path.is_file():
            raise InputError(
                f"{self.card_file}: {key}: there is no file at {path}. Check the path."
            )
        return fetched(path)

    def asking(self, finding: str, lines: list[str]) -> InputError:
        where = f"Add this to {self.card_file}, with your own values:"
        if self.card_file is None:
            where = "Put this in a .yaml file, with your own values, and give that as the model:"
            lines = [f"model: {self.place}", *lines]
        return InputError("\n  ".join([f"{self.place} {finding}. {where}", *lines]))


def is_foreign(model: str) -> bool:
    path = locate(model)
    if path.is_dir():
        saved = (path / CONFIG_FILE).is_file() and any((path / f).is_file() for f in WEIGHT_FILES)
        return saved or (path / CARD_FILE).is_file()
    if path.is_file():
        return path.suffix in (".yaml", ".yml")
    return _is_hub_name(model) or bool(FACTORY_NAME.fullmatch(model))


def _is_hub_name(model: str) -> bool:
    """A mistyped path, such as runs/nigth, is not sent to the Hub."""
    name = HUB_NAME.fullmatch(model)
    return bool(name and not Path(name[1]).exists() and not re.search(r"\.[a-z]+$", model))


def find(model: str) -> Found:
    path = locate(model)
    if not path.exists():
        if FACTORY_NAME.fullmatch(model):
            lines = [f"factory: {model}", "weights: best.pt", "classes: classes.txt"]
            raise InputError(
                f"{model} needs its weights and classes. Put this in a .yaml file, with your own "
                "values, and give that as the model:\n  " + "\n  ".join(lines)
            )
        return Found(model, Card(), None)
    file = path / CARD_FILE if path.is_dir() else path
    content = read_yaml(fetched(file)) if file.is_file() else {}
    refuse(f"{file} is not a model's card:", unknown_keys(Card, content))
    card = validate(Card, content, str(file))
    if card.factory and (card.model or not card.weights):
        raise InputError(f"{file}: `factory` goes with `weights`, and without `model`.")
    place: Path | str = file.parent
    if card.model:
        place = _beside(file, card.model)
        place = card.model if not place.exists() and _is_hub_name(card.model) else place
    return Found(place, card, file)


def _beside(card_file: Path, location: str) -> Path:
    return locate(location if "://" in location else card_file.parent / Path(location).expanduser())


def _hub_file(repository: str, name: str) -> Path | None:
    """A cached copy needs no network."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if (cached := try_to_load_from_cache(repository, name)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # The client raises HTTP, OS and its own errors.
        if name != CONFIG_FILE and isinstance(error, errors.EntryNotFoundError):
            return None
        raise InputError(
            f"There is no model at {repository}, and its {name} cannot be downloaded from the "
            f"Hugging Face Hub: {str(error).splitlines()[0]}\nCheck the name, or give a folder."
        ) from error
