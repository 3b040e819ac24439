"""Writing a model as one ONNX file, and running such a file."""

import os

# ONNX Runtime reads this once, when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
