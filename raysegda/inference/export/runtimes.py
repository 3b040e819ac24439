"""Running an ONNX graph on the CPU."""

import os
import sys
from collections.abc import Callable
from functools import lru_cache
from threading import Lock
from typing import Any

import numpy as np

from raysegda.errors import InputError

Run = Callable[[np.ndarray], list[np.ndarray]]  # from the graph's input to its outputs
COMPILED_SIZES = 4


def threads() -> int:
    """Like torch. ONNX Runtime would take every core of the host, even in a small container."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit():
        return int(asked)
    import joblib

    return joblib.cpu_count()


def onnx_runtime(graph: bytes, at_once: int = 1) -> Run:
    """`at_once` threads will call it side by side, and share the cores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads() - at_once + 1  # Each caller works too.
    options.log_severity_level = 4  # Its errors are raised too.
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda given: session.run(None, {session.get_inputs()[0].name: given})


def open_vino(graph: bytes, at_once: int = 1) -> Run:
    core = import_openvino().Core()
    model = core.read_model(graph)
    # Left to itself it would compute in bf16, which `export` has not checked.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads()}
    options["NUM_STREAMS"], compiling = at_once, Lock()

    @lru_cache(COMPILED_SIZES)
    def compiled(shape: tuple[int, ...]) -> Any:
        fixed = model.clone()
        fixed.reshape(list(shape))
        return core.compile_model(fixed, "CPU", options)

    def run(given: np.ndarray) -> list[np.ndarray]:
        with compiling:
            request = compiled(given.shape).create_infer_request()
        request.start_async([given])
        request.wait()
        return [tensor.data.copy() for tensor in request.output_tensors]

    return run


def import_openvino() -> Any:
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


RUNTIMES = {"onnxruntime": onnx_runtime, "openvino": open_vino}
