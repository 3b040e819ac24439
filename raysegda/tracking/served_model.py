"""The registered model's entry point. MLflow stores this source file, so nothing is pickled."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
    """Each thread that runs torch keeps OpenMP threads of its own, and a second such team slows
    both by a third. So the loading thread ends, and a server's threads all hand over to one.
    """

    # MLflow's checks by type hint do not know arrays.
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        keep_freed_memory()
        with ThreadPoolExecutor(1) as loader:
            weights = Path(context.artifacts["weights"])
            self.model = loader.submit(TrainedModel.load, weights).result()
        self.classes, self._worker = self.model.classes, ThreadPoolExecutor(1)

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        """Image files in base64 to PNG masks in base64, or N×H×W×C pixels to N×H×W indices."""
        answer = partial(
            answers, self.model, model_input, bool(params and params.get("confidence"))
        )
        try:
            if threading.current_thread() is threading.main_thread():
                return answer()
            return self._worker.submit(answer).result()
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error


mlflow.models.set_model(ServedModel())
