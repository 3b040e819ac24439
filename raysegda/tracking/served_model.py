"""The registered model's entry point. MLflow stores this file and runs it, so nothing is pickled."""

from pathlib import Path
from typing import Any

import mlflow
import numpy as np

from raysegda.models.trained import TrainedModel


class ServedModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context: Any) -> None:
        self.model = TrainedModel.load(Path(context.artifacts["weights"]))
        self.classes = self.model.classes

    # MLflow would take a type hint on model_input for a schema, and warn that it cannot use it.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        """N×H×W×3 uint8 RGB to N×H×W class indices."""
        return np.stack([self.model.segment(image) for image in model_input])


mlflow.models.set_model(ServedModel())
