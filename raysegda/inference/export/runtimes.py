"""Running an ONNX graph on the CPU."""

import os
import sys
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from raysegda.errors import InputError

COMPILED_SIZES = 4


def threads() -> int:
    """Like torch. ONNX Runtime would take every core of the host, even in a small container."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit():
        return int(asked)
    import joblib

    return joblib.cpu_count()


class OnnxRuntime:
    """`at_once` threads will call it side by side, and share the cores."""

    def __init__(self, graph: bytes | Path, at_once: int = 1) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads() - at_once + 1  # Each caller works too.
        options.log_severity_level = 4  # Its errors are raised too.
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def __call__(self, given: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {self._session.get_inputs()[0].name: given})


class OpenVino:
    """Compiles the graph anew for each size of image, which makes it a sixth faster."""

    def __init__(self, graph: bytes | Path, at_once: int = 1) -> None:
        self._core = _import_openvino().Core()
        self._model, self._starting = self._core.read_model(graph), Lock()
        # Left to itself it would compute in bf16, which `export` has not checked.
        self._options = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads(),
            "NUM_STREAMS": str(at_once),
        }
        self._compiled = lru_cache(COMPILED_SIZES)(self._compile)
        has_notes = self._model.has_rt_info("framework")
        notes = self._model.get_rt_info("framework").astype(dict) if has_notes else {}
        self.metadata = {key: note.astype(str) for key, note in notes.items()}

    def _compile(self, shape: tuple[int, ...]) -> Any:
        fixed = self._model.clone()
        fixed.reshape(list(shape))
        return self._core.compile_model(fixed, "CPU", self._options)

    def __call__(self, given: np.ndarray) -> list[np.ndarray]:
        # Its bindings deadlock if two threads make their first arrays at once.
        with self._starting:
            request = self._compiled(given.shape).create_infer_request()
            request.start_async([given])  # `infer` would use only the first stream.
        request.wait()
        return [tensor.data.copy() for tensor in request.output_tensors]


def _import_openvino() -> Any:
    """Without its converter, whose import reports to Intel."""
    converter = "openvino.tools.ovc"
    earlier = sys.modules.setdefault(converter, None)  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError as error:
        raise InputError(
            "--runtime openvino needs OpenVINO. In raysegda's folder: pip install '.[openvino]'"
        ) from error
    finally:
        if earlier is None:
            del sys.modules[converter]
    return openvino
