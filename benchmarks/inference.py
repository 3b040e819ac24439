"""`evaluate` and `predict` on 2048×1024 frames, beside a plain batch-1 fp32 loop.

    python benchmarks/inference.py [--frames N] [--model RUN]

Without a run, both sides use DAFormer with random weights. With one, the plain loop runs that
run's own network. Loading the model is left out.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import inputs
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from plain.networks import DAFormer
from step import timed

from raysegda.data.dataset import Dataset
from raysegda.data.images import fitted_size
from raysegda.inference.prediction import MaskFolder, find_pictures
from raysegda.models.trained import TrainedModel
from raysegda.train.evaluation import evaluate

Network = Callable[[torch.Tensor], torch.Tensor]
CLASSES = 19


@torch.no_grad()
def plain_masks(
    network: Network, size: tuple[int, int], root: Path
) -> Iterator[tuple[str, np.ndarray]]:
    for path in sorted((root / "raw/images").iterdir()):
        image = np.asarray(Image.open(path))
        pixels = torch.from_numpy(cv2.resize(image, size)).permute(2, 0, 1)[None].contiguous()
        logits = network(pixels.to(inputs.device()) / 255).contiguous()
        logits = F.interpolate(logits, image.shape[:2], mode="bilinear")
        yield path.name, logits.max(1).indices[0].byte().cpu().numpy()


def compare(root: Path, run: Path | None) -> dict[str, dict[str, float]]:
    if run is None:
        inputs.learner_for("daformer gta-cityscapes", root).model().save(root / "m.safetensors")
    model = TrainedModel.load(run or root / "m.safetensors")
    model.classes = [*model.classes, *map(str, range(len(model.classes), CLASSES))]
    stock = DAFormer().to(inputs.device()).eval()
    network = (lambda x: model.network(x).logits) if run else (lambda x: stock(x)[0])
    size, dataset = fitted_size(2048, 1024, model.frame_size), Dataset(root / "frames")
    pictures = find_pictures([str(root / "raw")], root / "masks")

    def plain_evaluate() -> None:
        for name, mask in plain_masks(network, size, root):
            label = np.asarray(Image.open(root / "raw/labels" / name)).astype(np.int64)
            np.bincount((CLASSES * label + mask)[label != 255], minlength=CLASSES**2)

    def plain_predict() -> None:
        for name, mask in plain_masks(network, size, root):
            Image.fromarray(mask).save(root / name)

    model.segment(dataset.image(0)), next(plain_masks(network, size, root))
    work = {
        "evaluate": (lambda: evaluate(model, dataset), plain_evaluate),
        "predict": (
            lambda: MaskFolder(root / "masks", pictures, False, False).write(model, None, int),
            plain_predict,
        ),
    }
    figures = {}
    for name, sides in work.items():
        ours, plain = (timed(side) / len(dataset) for side in sides)
        figures[name] = {"speedup": plain / ours, "ours_seconds": ours, "plain_seconds": plain}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=60 if torch.cuda.is_available() else 4)
    parser.add_argument("--model", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        inputs.keep_cache_in(root)
        inputs.write_inputs(root, options.frames)
        print(json.dumps(compare(root, options.model)))


if __name__ == "__main__":
    main()
