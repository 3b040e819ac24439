"""A model as it lies in a file: ours, or one that a paper's authors released."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from raysegda.config.migration import ADDED
from raysegda.config.schema import Architecture
from raysegda.config.types import Precision
from raysegda.data.images import Box
from raysegda.data.intake import Intake
from raysegda.errors import InputError
from raysegda.models.weights import Tensors, read_header, read_tensors, weights_sha256, write_stored
from raysegda.storage.cache import fetched
from raysegda.storage.files import MODEL_FILE, check_version

FORMAT_VERSION = 2


@dataclass(frozen=True)
class StoredModel:
    architecture: Architecture
    tensors: Tensors
    classes: list[str]
    frame_size: Box | None  # images are fitted into this box
    window: Box | None = None  # and segmented in sliding windows of this size
    unscored: Sequence[str] = ()  # classes that its mIoU leaves out
    precision: Precision = "auto"
    frozen_norm: bool = False  # its BatchNorm statistics are not those of its training data
    mlflow_run_id: str | None = None  # of the run that trained it
    # The location, by fingerprint, of each dataset whose labels it has learned from.
    trained_on: dict[str, str] = field(default_factory=dict)
    intake: Intake = field(default_factory=Intake, kw_only=True)

    def write(self, path: Path) -> None:
        fields = set(Architecture.model_fields)
        header = {
            "format_version": FORMAT_VERSION,
            "architecture": self.architecture.model_dump(mode="json", include=fields),
            "classes": self.classes,
            "frame_size": self.frame_size,
            "window": self.window,
            "unscored": list(self.unscored),
            "precision": self.precision,
            "frozen_norm": self.frozen_norm,
            "mlflow_run_id": self.mlflow_run_id,
            "trained_on": self.trained_on,
            "intake": self.intake.model_dump(mode="json"),
        }
        write_stored(path, self.tensors, header)


def model_file(path: Path) -> Path:
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        raise InputError(
            f"There is no model at {path}. Give the --out directory of a finished run or sweep, "
            "a URI such as models:/NAME@champion, a released checkpoint, or another library's "
            "model as a folder, a Hub name or a card."
        )
    if file.suffix.lower() == ".onnx":
        raise InputError(f"{file} is an exported file, which only predicts. Give the run.")
    return fetched(file)


def read_own(file: Path) -> StoredModel | None:
    """None if raysegda did not write `file`."""
    header = read_header(file) if file.suffix == ".safetensors" else {}
    if not header:
        return None
    if "architecture" not in header:
        raise InputError(f"{file} is a training checkpoint. Give the run's directory.")
    check_version(header, FORMAT_VERSION, file)
    frame, window = (header[key] and tuple(header[key]) for key in ("frame_size", "window"))
    architecture = Architecture.model_validate(ADDED["model"] | header["architecture"])
    tensors = read_tensors(file)
    if weights_sha256(tensors) != header["sha256"]:
        raise InputError(f"{file} is damaged: its checksum differs. Restore it from a copy.")
    rest = [header[key] for key in ("unscored", "precision", "frozen_norm", "mlflow_run_id")]
    rest.append(header.get("trained_on", {}))
    intake = Intake.model_validate(header.get("intake", {}))
    use = header["classes"], frame, window
    return StoredModel(architecture, tensors, *use, *rest, intake=intake)
