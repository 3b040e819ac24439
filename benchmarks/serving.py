"""The serving figures in docs/shipping.md: a JPEG through `mlflow models serve`, and `predict`.

    python benchmarks/serving.py MODEL IMAGE [FILE.onnx ...] [--requests N]

The server runs MODEL in fp32, on 127.0.0.1. A request is timed from the JPEG's bytes to the decoded
mask, and so is the same work in this process, on IMAGE and on IMAGE at four times the size.
Each FILE is given to a new `raysegda predict` process, with IMAGE.
"""

import argparse
import base64
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import cv2
import numpy as np

from raysegda import api
from raysegda.models.allocator import keep_freed_memory
from raysegda.tracking.packaging import package

HOST, ENLARGED, COMMANDS = "127.0.0.1", 4, 5
# Long enough for the other side's threads to stop spinning.
PAUSE = 0.05


@contextmanager
def serving(model: Path) -> Iterator[int]:
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", str(model)]
    command += ["--env-manager", "local", "--host", HOST, "--port", str(port)]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    server = subprocess.Popen(
        command, cwd=model.parent, env=os.environ | path, stdout=subprocess.DEVNULL, process_group=0
    )
    while True:
        if server.poll() is not None:
            sys.exit("The server did not start.")
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                break
        time.sleep(0.2)
    try:
        yield port
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def served(port: int, jpeg: bytes) -> np.ndarray:
    connection = HTTPConnection(HOST, port)
    body = json.dumps({"inputs": [base64.b64encode(jpeg).decode()]})
    connection.request("POST", "/invocations", body, {"Content-Type": "application/json"})
    (answer,) = json.load(connection.getresponse())["predictions"]
    png = np.frombuffer(base64.b64decode(answer["mask"]), np.uint8)
    return cv2.imdecode(png, cv2.IMREAD_UNCHANGED)


def in_process(segment: Callable[[np.ndarray], np.ndarray], jpeg: bytes) -> np.ndarray:
    return segment(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB))


def medians(rounds: int, *ways: Callable[[], object]) -> list[float]:
    """In seconds. The ways take turns, so that a slow moment costs each."""
    seconds = np.empty((1 + rounds, len(ways)))
    for turn, index in np.ndindex(seconds.shape):
        time.sleep(PAUSE)
        start = time.perf_counter()
        ways[index]()
        seconds[turn, index] = time.perf_counter() - start
    return [statistics.median(own) for own in seconds[1:].T]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("files", nargs="*")
    parser.add_argument("--requests", type=int, default=7)
    options = parser.parse_args()
    keep_freed_memory()  # as the server does
    model, image = api.load_model(options.model), cv2.imread(options.image)
    model.precision = "fp32"
    with tempfile.TemporaryDirectory() as name:
        model.save(weights := Path(name, "model.safetensors"))
        (folder := Path(name, "packaged")).mkdir()
        with serving(package(weights, model.classes, folder)) as port:
            for frame in image, cv2.resize(image, None, fx=ENLARGED, fy=ENLARGED):
                jpeg = cv2.imencode(".jpg", frame)[1].tobytes()
                ways = partial(served, port, jpeg), partial(in_process, model.segment, jpeg)
                assert np.mean(ways[0]() == ways[1]()) > 0.999
                there, here = medians(options.requests, *ways)
                print(
                    f"{frame.shape[1]}×{frame.shape[0]}, {len(jpeg) / 1000:.0f} KB: served in "
                    f"{1000 * there:.1f} ms, in process {1000 * here:.1f} ms: {there / here:.2f}×"
                )
        for file in options.files:
            command = [sys.executable, "-m", "raysegda", "predict", file, options.image]
            command += ["--out", f"{name}/masks"]
            (seconds,) = medians(COMMANDS, partial(subprocess.check_output, command))
            print(f"predict {file}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
