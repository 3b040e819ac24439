"""The registered model's entry point. MLflow stores this source file, so nothing is pickled."""

from pathlib import Path
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.model import PythonModel

from raysegda.errors import InputError
from raysegda.inference.payloads import answers
from raysegda.models.allocator import keep_freed_memory
from raysegda.models.trained import TrainedModel


class ServedModel(PythonModel):
    # MLflow's checks by type hint do not know arrays.
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        keep_freed_memory()
        self.model = TrainedModel.load(Path(context.artifacts["weights"]))
        self.classes = self.model.classes

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        """Image files in base64 to PNG masks in base64, or N×H×W×C pixels to N×H×W indices."""
        try:
            return answers(self.model, model_input, bool(params and params.get("confidence")))
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error


mlflow.models.set_model(ServedModel())
