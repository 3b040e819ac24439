"""Writing a model back in the format of the library that it came from."""

import tempfile
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from raysegda.errors import InputError
from raysegda.models.foreign.finding import CARD_FILE
from raysegda.models.foreign.network import Description, ForeignSegmenter
from raysegda.models.stored import StoredModel
from raysegda.models.weights import load_exactly
from raysegda.storage.files import MODEL_FILE, copy_file, make_directory, write_json
from raysegda.storage.outputs import Outputs


def write_back(stored: StoredModel, origin: object, folder: Path) -> list[Path]:
    """With a card, so that the folder also serves as a model here."""
    if stored.architecture.head != "own":
        raise InputError(
            f"{origin} is one of raysegda's own networks, which no other library builds. "
            "`raysegda export` writes it as ONNX."
        )
    description = Description.of(stored.tensors)
    ours = ForeignSegmenter(stored.architecture, len(stored.classes), description)
    library = description.source()
    load_exactly(ours, stored.tensors, origin)
    network = library.build()
    load_exactly(network, ours.library_weights(), origin)
    with tempfile.TemporaryDirectory(prefix="raysegda-") as name:
        draft = Path(name)
        library.save(network, stored.classes, draft)
        for file, settings in description.files.items():
            write_json(draft / file, settings)
        yaml = YAML(typ="safe", pure=True)
        yaml.dump(_card(stored, description), draft / CARD_FILE)
        names, outputs = sorted(file.name for file in draft.iterdir()), Outputs(folder)
        outputs.check(names)
        make_directory(folder)
        for file in names:
            with outputs.writing(file) as partial:
                copy_file(draft / file, partial)
    return [folder / file for file in names]


def _card(stored: StoredModel, description: Description) -> dict[str, Any]:
    card: dict[str, Any] = {"classes": stored.classes, "bgr": description.bgr}
    count = 1 if description.grey else 3
    card |= {key: getattr(stored.architecture, key)[:count] for key in ("mean", "std")}
    card |= {"size": stored.frame_size and list(stored.frame_size)}
    card |= {"window": list(description.fixed_size)} if description.fixed_size else {}
    if description.library == "factory":
        output = "probabilities" if description.probabilities else "logits"
        card |= description.config | {"weights": MODEL_FILE, "output": output}
    return card
