"""From another library's model to a model file of ours, which then serves every command."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raysegda.config.loading import validate
from raysegda.config.migration import ADDED, IMAGENET
from raysegda.config.schema import Architecture
from raysegda.data.classes import folded, is_name, read_classes
from raysegda.data.images import VOID, Box
from raysegda.errors import InputError
from raysegda.models.foreign.finding import (
    CONFIG_FILE,
    INDEX_SUFFIX,
    WEIGHT_FILES,
    Card,
    Found,
    find,
)
from raysegda.models.foreign.libraries import Json, Library
from raysegda.models.foreign.network import Description, ForeignSegmenter, scores_in
from raysegda.models.foreign.preprocessing import READERS
from raysegda.models.layers import stretch_to_multiple
from raysegda.models.stored import StoredModel
from raysegda.models.weights import read_tensors
from raysegda.storage.cache import made_file
from raysegda.storage.files import file_stamp, read_json
from raysegda.storage.provenance import code_version

MAX_SETTINGS_BYTES = 10_000_000
# Heights and widths that are odd after every halving, and the multiples that a network may need.
PROBES, MULTIPLES = ((129, 191), (257, 129)), (1, 2, 4, 8, 16, 32, 64, 128)
STAGES = 4
PARTS_WIDTH = 128  # of the networks of PRN and the contrastive loss


def converted(model: str) -> Path:
    """A file in the cache, made once for each state of the model's files."""
    found = find(model)
    description = _description(found)
    card = _completed(found, description)
    weights, library = _weight_files(found), description.source()
    with _blaming(found):
        release = library.release()
    code = code_version(*filter(None, [card.factory]))
    facts = description, card, list(map(file_stamp, weights)), release, code
    name = f"models/{hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]}.safetensors"
    size = sum(file.stat().st_size for file in weights)
    return made_file(name, size, lambda to: _convert(found, card, description, weights).write(to))


@contextmanager
def _blaming(found: Found) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{found.place}: {error}") from error
    except Exception as error:  # Settings that a library cannot use may raise anything.
        raise InputError(
            f"{found.place}: its network cannot be built and run ({type(error).__name__}: {error})."
            " Check that it loads in its own library."
        ) from error


def _settings(file: Path) -> Json:
    if file.stat().st_size > MAX_SETTINGS_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_SETTINGS_BYTES:,} bytes for settings.")
    if not isinstance(content := read_json(file), dict):
        raise InputError(f"{file} must hold a JSON object. Restore it from a copy.")
    return content


def _description(found: Found) -> Description:
    if found.card.factory:
        return Description(library="factory", config={"factory": found.card.factory})
    file = found.file(CONFIG_FILE)
    config = _settings(file) if file else {}
    if not config.keys() & {"_model_class", "model_type"}:
        raise InputError(
            f"{found.place} has no {CONFIG_FILE} of transformers or segmentation_models.pytorch. "
            "Give the folder that save_pretrained wrote, or a card with `factory` and `weights`."
        )
    library: Any = "smp" if "_model_class" in config else "transformers"
    own = found.file(name := READERS[library][0])
    return Description(library=library, config=config, files={name: _settings(own)} if own else {})


def _weight_files(found: Found) -> list[Path]:
    if found.card.weights:
        return [found.named("weights")]
    file = next(filter(None, map(found.file, WEIGHT_FILES)), None)
    if file is None:
        raise InputError(f"{found.place} has no weights: none of {', '.join(WEIGHT_FILES)}.")
    if not file.name.endswith(INDEX_SUFFIX):
        return [file]
    listed = _settings(file).get("weight_map")
    names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    pieces = [piece for name in names if Path(name).name == name and (piece := found.file(name))]
    if not names or len(pieces) < len(names):
        raise InputError(f"{file} lists files that are not beside it. Copy the whole model.")
    return pieces


def _completed(found: Found, description: Description) -> Card:
    """The card, over what the model's own files say. All that is missing is asked for at once."""
    values: dict[str, Any] = {"classes": _own_classes(found, description.config)}
    for name, settings in description.files.items():
        try:
            values |= READERS[description.library][1](settings)
        except (LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise InputError(
                f"{found.place}: {name} is not understood ({error!r}). Remove it, and give its "
                "values in a card."
            ) from error
    values |= found.card.model_dump(mode="json", exclude_unset=True)
    if isinstance(found.card.classes, str):
        values["classes"] = read_classes(found.named("classes")).names
    card = validate(Card, values, str(found.place))
    examples = {
        "classes": "[background, road, car]  # in the order of its outputs; or a classes file",
        "mean": f"{IMAGENET['mean']}  # ImageNet's. It is given (pixel / 255 - mean) / std",
        "std": f"{IMAGENET['std']}  # without normalisation: mean [0, 0, 0], std [1, 1, 1]",
    }
    if missing := [key for key in examples if not getattr(card, key)]:
        lines = [f"{key}: {examples[key]}" for key in missing]
        raise found.asking(f"does not state its {', '.join(missing)}", lines)
    assert card.mean and card.std and card.classes
    if (len(card.mean), len(card.std)) not in ((1, 1), (3, 3)):
        raise InputError(
            f"{found.place}: mean and std need three values each, or one for a network that takes "
            "one channel. Networks with other numbers of channels are not taken."
        )
    names = [folded(name) for name in card.classes]
    if len(set(names)) < len(names) or not all(map(is_name, names)) or len(names) > VOID:
        finding = f"needs at most {VOID} classes, each with a name of its own"
        raise found.asking(finding, [f"classes: {examples['classes']}"])
    return card.model_copy(update={"classes": names})


def _own_classes(found: Found, config: Json) -> list[str] | None:
    labels = config.get("id2label")
    names = [labels.get(str(i)) for i in range(len(labels))] if isinstance(labels, dict) else []
    given = [name for name in names if isinstance(name, str)]
    if given and given == names and not all(re.fullmatch(r"LABEL_\d+", name) for name in given):
        return given if len(given) > 1 else ["background", *given]
    file = None if found.card.classes else found.file("classes.txt")
    return read_classes(file).names if file else None


@torch.no_grad()
def _convert(
    found: Found, card: Card, description: Description, weights: list[Path]
) -> StoredModel:
    assert card.mean and card.std and isinstance(card.classes, list)
    library = description.source()
    tensors = {key: value for file in weights for key, value in read_tensors(file).items()}
    with _blaming(found), torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = library.load(tensors, weights[0].name).eval()
        images, sizing = _accepted_input(network, len(card.mean), card.window)
        scores = scores_in(network(images))
    if max(scores.shape[1], 2) != len(card.classes):
        finding = f"has outputs for {max(scores.shape[1], 2)} classes, not {len(card.classes)}"
        raise found.asking(finding, ["classes: [background, road, car]  # in the outputs' order"])
    if description.library != "factory" and card.output == "probabilities":
        raise InputError(f"{found.card_file}: `output` is only for a factory. Remove it.")
    unclear = description.library == "factory" and 0 <= scores.min() <= scores.max() <= 1
    if unclear and not card.output:
        raise found.asking("gives scores from 0 to 1", ["output: probabilities  # or logits"])
    facts = sizing | {"bgr": card.bgr, "probabilities": card.output == "probabilities"}
    facts["grey"] = len(card.mean) == 1
    architecture = validate(
        Architecture,
        ADDED["model"]
        | {"encoder": library.name, "head": "own", "width": PARTS_WIDTH, "dilations": [1]}
        | {"align_corners": False, "hrda": False}
        | {"mean": (card.mean * 3)[:3], "std": (card.std * 3)[:3]},
        str(found.place),
    )
    with _blaming(found):
        description = description.model_copy(update=facts | _features(library, network, images))
        ours = ForeignSegmenter(architecture, len(card.classes), description, network).eval()
        again = ours.head(ours.encoder(images), images).logits[:, -scores.shape[1] :]
    if ours.encoder.channels and not torch.allclose(again, scores, 1e-3, 1e-3):
        raise InputError(
            f"{found.place} gives other scores when its encoder and head are run apart, with "
            f"{library.package} {library.release()}. Give it as a `factory`."
        )
    window = description.fixed_size
    return StoredModel(architecture, ours.state_dict(), card.classes, card.size, window)


def _accepted_input(network: nn.Module, bands: int, window: Box | None) -> tuple[Tensor, Json]:
    """Images that the network takes, and which sizes it takes, as fields of a `Description`."""
    noise = [torch.randn(1, bands, *size) for size in PROBES]
    trials: list[tuple[list[Tensor], Json]] = [
        ([stretch_to_multiple(images, multiple) for images in noise], {"multiple": multiple})
        for multiple in MULTIPLES
    ]
    trials += [([torch.randn(1, bands, *window[::-1])], {"fixed_size": window})] if window else []
    for probes, sizing in trials:
        try:
            for images in probes:
                network(images)
            return probes[0], sizing
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            failure = error
    raise InputError(
        f"Its network takes no image of {bands} channels that was tried ({failure}). Give a mean "
        "and std for each channel, and `window: [WIDTH, HEIGHT]` if it takes only one size."
    )


def _features(library: Library, network: nn.Module, images: Tensor) -> Json:
    """The encoder's maps that parts may use, and the width of the head's last features."""
    if (pieces := library.pieces(deepcopy(network))) is None:
        return {}
    maps = list(pieces.encode(pieces.encoder, images))
    real = [i for i, m in enumerate(maps) if m.shape[1] and m.shape[-1] < images.shape[-1]]
    channels = {position: maps[position].shape[1] for position in real[-STAGES:]}
    return {"channels": channels, "width": pieces.decoder(maps).shape[1]}
