"""A trained model as an MLflow pyfunc model, which loads without raysegda installed."""

import warnings
from importlib.metadata import version
from pathlib import Path

import mlflow
import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

from raysegda.storage.files import copy_file
from raysegda.storage.provenance import PACKAGE

# What served_model.py imports, directly or through raysegda's source, which the model carries.
REQUIREMENTS = [
    "cachetools",
    "filelock",
    "huggingface-hub",
    "mlflow",
    "numpy",
    "opencv-python-headless",
    "pillow",
    "pydantic",
    "rasterio",
    "safetensors",
    "tifffile",
    "timm",
    "torch",
]
SIGNATURE = ModelSignature(
    # A list of images. Given uint8, MLflow's server would cast floats of 0 to 1 to black.
    Schema([TensorSpec(np.dtype(object), (-1,))]),
    # That of arrays. MLflow does not enforce it, and files are answered with files.
    Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1))]),
    ParamSchema([ParamSpec("confidence", "boolean", False)]),
)


def package(model: Path, classes: list[str], folder: Path) -> Path:
    """Writes it inside the empty `folder`."""
    # Imported late, as they load torch.
    from raysegda.models.foreign.libraries import packages_for
    from raysegda.models.weights import read_header

    # MLflow reads the weights' path as a URI, and the user's folder may have ? or % in its name.
    copy_file(model, weights := folder / model.name)
    needed = [*REQUIREMENTS, *packages_for(read_header(weights)["architecture"]["encoder"])]
    # MLflow's warnings here are advice on inferring the signature, which is given.
    with warnings.catch_warnings(record=True):
        mlflow.pyfunc.save_model(
            folder / "model",
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={"weights": str(weights)},
            code_paths=[str(PACKAGE)],
            signature=SIGNATURE,
            # A local label such as +cu130 exists only on the index it came from.
            pip_requirements=[f"{r}=={version(r).partition('+')[0]}" for r in needed],
            metadata={"classes": classes},
        )
    return folder / "model"
