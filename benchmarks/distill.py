"""The table in docs/distilling.md: `raysegda distill` with its defaults, against its teacher.

    python benchmarks/distill.py OUT --case NAME TEACHER IMAGES VAL [--case ...] [--no-timing]

VAL is a prepared dataset, which the command never sees. Finished runs and their scores are kept.
The timing is of `segment` in fp32, on VAL's first image and on that image at four times the size:
of both models in PyTorch, and of both exported and in ONNX Runtime.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from shifts import measured

from raysegda import api
from raysegda.config.inference import Inference
from raysegda.data.dataset import Dataset
from raysegda.models.interface import Model

FP32 = Inference(precision="fp32")
ONNX = Inference(runtime="onnxruntime")
ROUNDS, STUDENT_CALLS, ENLARGED = 7, 5, 4


def scored(name: str, teacher: str, images: str, val: str, out: Path) -> dict:
    record = out / f"{name}.json"
    if not record.exists():
        command = [sys.executable, "-m", "raysegda", "distill", teacher, images]
        variables = {"RAYSEGDA_HOME": str(out / "home"), "RAYSEGDA_CACHE": str(out / "cache")}
        found = measured([*command, "--out", str(out / name)], variables)
        for role, model in {"teacher": teacher, "student": out / name}.items():
            scores = api.evaluate(model, val, FP32)
            found[role] = {"miou": scores.miou, "iou": scores.iou}
        record.write_text(json.dumps(found, indent=2))
    return json.loads(record.read_text())


def milliseconds(teacher: Model, student: Model, image: np.ndarray) -> list[float]:
    """Medians. The models take turns, so that a slow moment costs both."""
    seconds: list[list[float]] = [[], []]
    for _ in range(1 + ROUNDS):
        for model, calls, own in zip((teacher, student), (1, STUDENT_CALLS), seconds, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                model.segment(image)
            own.append((time.perf_counter() - start) / calls)
    return [1000 * statistics.median(own[1:]) for own in seconds]


def print_speeds(runtime: str, models: list[Model], image: np.ndarray) -> None:
    for frame in (image, cv2.resize(image, None, fx=ENLARGED, fy=ENLARGED)):
        slow, fast = milliseconds(*models, frame)
        size = f"{frame.shape[1]}×{frame.shape[0]}"
        print(f"  {runtime}, {size}: {slow:.0f} ms to {fast:.1f} ms, {slow / fast:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--case", nargs=4, action="append", required=True)
    parser.add_argument("--no-timing", action="store_true")
    options = parser.parse_args()
    for name, teacher, images, val in options.case:
        found = scored(name, teacher, images, val, options.out)
        print(
            f"{name}: mIoU {found['teacher']['miou']:.1f} to {found['student']['miou']:.1f}, "
            f"in {found['cpu'] / 60:.1f} CPU minutes"
        )
        pair = teacher, options.out / name
        files = [options.out / f"{name}-{role}.onnx" for role in ("teacher", "student")]
        for model, file in zip(pair, files, strict=True):
            if not file.exists():
                api.export(model, file)
        if not options.no_timing:
            image = Dataset(val).image(0)
            print_speeds("PyTorch", [api.load_model(model, FP32) for model in pair], image)
            print_speeds("ONNX Runtime", [api.load_model(file, ONNX) for file in files], image)


if __name__ == "__main__":
    main()
