"""The registered model's entry point. MLflow stores this source file, so nothing is pickled."""

from pathlib import Path
from typing import Any

import mlflow
import numpy as np
from mlflow.pyfunc.model import PythonModel

from raysegda.models.trained import TrainedModel


class ServedModel(PythonModel):
    # The signature checks the input. MLflow's checks by type hint do not know arrays.
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        self.model = TrainedModel.load(Path(context.artifacts["weights"]))
        self.classes = self.model.classes

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        """N×H×W×3 uint8 RGB to N×H×W class indices."""
        return np.stack([self.model.segment(image) for image in model_input])


mlflow.models.set_model(ServedModel())
