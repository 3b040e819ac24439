"""The speed table in docs/shipping.md: exported files beside the loops that a user would write.

    python benchmarks/export.py MODEL IMAGES VAL OUT [--no-timing] [--no-scores]

IMAGES calibrate int8, and VAL is a prepared dataset. Files and scores are kept in OUT. The timing
is from an array to its mask, on VAL's first image and on that image at four times the size.
Nothing computes in bf16. MODEL must take 8-bit RGB, without sliding windows.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raysegda import api
from raysegda.config.inference import Inference
from raysegda.data.dataset import Dataset
from raysegda.data.images import Box, fitted_size
from raysegda.inference.export.runtimes import OnnxRuntime, threads

Segment = Callable[[np.ndarray], np.ndarray]
FP32 = Inference(precision="fp32")
TORCH, ONNX, TRAINED = "plain PyTorch loop", "plain ONNX Runtime export", "the trained model"
EXPORTS = [(kind, runtime) for kind in ("fp32", "int8") for runtime in ("onnxruntime", "openvino")]
ROUNDS, ENLARGED = 5, 4
# Long enough for the last runtime's threads to stop spinning.
PAUSE = 0.1


class Plain(nn.Module):
    """The same weights in PyTorch's own layers."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self.network = api.load_model(model).network.cpu()
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.__class__ = nn.Linear
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images).logits


def as_frame(image: np.ndarray, size: Box) -> np.ndarray:
    return cv2.resize(image, size).transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255


def plain_torch(network: Plain, size: Box) -> Segment:
    @torch.inference_mode()
    def segment(image: np.ndarray) -> np.ndarray:
        logits = network(torch.from_numpy(as_frame(image, size)))
        logits = F.interpolate(logits, image.shape[:2], mode="bilinear")
        return logits.max(1).indices[0].byte().numpy()

    return segment


def plain_onnx(network: Plain, size: Box, file: Path) -> Segment:
    """`torch.onnx.export` at the frame's size, with OpenCV before and after."""
    if not file.exists():
        example = torch.zeros(1, 3, *size[::-1])
        torch.onnx.export(network, (example,), file, external_data=False, verbose=False)
    run = OnnxRuntime(file.read_bytes())

    def segment(image: np.ndarray) -> np.ndarray:
        logits = np.ascontiguousarray(run(as_frame(image, size))[0][0].transpose(1, 2, 0))
        return cv2.resize(logits, image.shape[1::-1]).argmax(2).astype(np.uint8)

    return segment


def scores(model: str, val: str, out: Path) -> dict[str, float]:
    record = out / "miou.json"
    found = json.loads(record.read_text()) if record.exists() else {}
    ways = {f"{k}, {r}": (out / f"{k}.onnx", Inference(runtime=r)) for k, r in EXPORTS}
    for name, (path, inference) in ({TRAINED: (model, FP32)} | ways).items():
        if name not in found:
            found[name] = api.evaluate(path, val, inference).miou
            record.write_text(json.dumps(found))
    return found


def milliseconds(ways: dict[str, tuple[Segment, int]], image: np.ndarray) -> dict[str, float]:
    """Medians for an image, with so many at once. All take turns, so a slow moment costs each."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    with ThreadPoolExecutor(threads()) as pool:
        for _ in range(1 + ROUNDS):
            for name, (segment, at_once) in ways.items():
                time.sleep(PAUSE)
                start = time.perf_counter()
                list((pool.map if at_once > 1 else map)(segment, [image] * at_once))
                seconds[name].append((time.perf_counter() - start) / at_once)
    return {name: 1000 * statistics.median(own[1:]) for name, own in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "images", "val":
        parser.add_argument(name)
    parser.add_argument("out", type=Path)
    parser.add_argument("--no-timing", action="store_true")
    parser.add_argument("--no-scores", action="store_true")
    options = parser.parse_args()
    model, out, image = options.model, options.out, Dataset(options.val).image(0)
    for kind, images in {"fp32": None, "int8": options.images}.items():
        if not (out / f"{kind}.onnx").exists():
            api.export(model, out / f"{kind}.onnx", int8=images)
    trained, network = api.load_model(model, FP32), Plain(model)
    size = fitted_size(*image.shape[1::-1], trained.frame_size)
    ways = {TORCH: (plain_torch(network, size), 1), TRAINED: (trained.segment, 1)}
    ways[ONNX] = plain_onnx(network, size, out / "plain.onnx"), 1
    if not options.no_scores:
        for name, miou in scores(model, options.val, out).items():
            print(f"{name}: mIoU {miou:.2f}")
    if options.no_timing:
        return
    for kind, runtime in EXPORTS:
        for at_once in {1, threads() if kind == "int8" else 1}:
            loaded = api.load_model(
                out / f"{kind}.onnx", Inference(runtime=runtime), at_once=at_once
            )
            name = f"{kind}, {runtime}" + f", {loaded.at_once} at once" * (at_once > 1)
            ways[name] = loaded.segment, loaded.at_once
    for frame in image, cv2.resize(image, None, fx=ENLARGED, fy=ENLARGED):
        print(f"{frame.shape[1]}×{frame.shape[0]}: ms; times as fast as {TORCH}, and as {ONNX}")
        found = milliseconds(ways, frame)
        for name, own in found.items():
            print(f"  {name:30}{own:7.1f}{found[TORCH] / own:6.2f}{found[ONNX] / own:6.2f}")


if __name__ == "__main__":
    main()
