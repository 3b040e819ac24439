"""The registered model's entry point. MLflow stores this source file, so nothing is pickled."""

from pathlib import Path
from typing import Any

import mlflow
import numpy as np
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.model import PythonModel

from raysegda.models.trained import TrainedModel


class ServedModel(PythonModel):
    # MLflow's checks by type hint do not know arrays.
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        self.model = TrainedModel.load(Path(context.artifacts["weights"]))
        self.classes = self.model.classes

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        """N×H×W×3 uint8 RGB to N×H×W class indices."""
        return np.stack([self.model.segment(_as_bytes(image)) for image in model_input])


def _as_bytes(image: Any) -> np.ndarray:
    """JSON has no uint8, so its numbers are taken only if they are evidently pixel values."""
    pixels = np.asarray(image)
    pixels = np.array(pixels.tolist()) if pixels.dtype == object else pixels
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        problem = f"has the shape {pixels.shape}"
    elif pixels.dtype.kind not in "uif":
        problem = "does not hold numbers"
    elif pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        problem = "holds floats from 0 to 1. Multiply them by 255, and round"
    elif pixels.dtype != np.uint8 and not np.isin(pixels, range(256)).all():
        problem = f"holds other numbers, from {pixels.min():g} to {pixels.max():g}"
    else:
        return pixels.astype(np.uint8, copy=False)
    raise MlflowException.invalid_parameter_value(
        f"Give N×H×W×3 RGB images as uint8: whole numbers from 0 to 255. An image {problem}."
    )


mlflow.models.set_model(ServedModel())
