"""The table in docs/your-model.md: two models from other libraries, adapted and given back.

    python benchmarks/foreign.py OUT SOURCE TARGET VAL [KEY=VALUE ...] [--only segformer|unet]

SOURCE and VAL are prepared datasets. Each model is trained briefly on SOURCE by a plain loop, and
saved by its library. `adapt` then gets only that folder and TARGET. Finished stages are kept.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
import transformers

from raysegda import api
from raysegda.config.inference import Inference
from raysegda.config.migration import IMAGENET
from raysegda.data.dataset import Dataset

FRAME, CROP, BATCH = (256, 192), 128, 4
STEPS = {"segformer": 500, "unet": 250}  # The U-Net's encoder is pretrained.
FP32 = Inference(precision="fp32")


def normalised(image: np.ndarray) -> torch.Tensor:
    pixels = (image / 255 - IMAGENET["mean"]) / IMAGENET["std"]
    return torch.tensor(pixels).float().permute(2, 0, 1)


def logits(network: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    output = network(images)
    return getattr(output, "logits", output)


def train(kind: str, source: Dataset, folder: Path) -> None:
    torch.manual_seed(0)
    rng, classes = np.random.default_rng(0), source.manifest.classes
    if kind == "segformer":  # B0
        config = transformers.SegformerConfig(id2label=dict(enumerate(classes)))
        network = transformers.SegformerForSemanticSegmentation(config)
    else:
        widths = {"decoder_channels": (128, 64, 32, 16, 16), "classes": len(classes)}
        network = smp.Unet("tu-resnet18.a1_in1k", encoder_weights=True, **widths)
    rows = range(len(source))
    images = [normalised(cv2.resize(source.image(row), FRAME)) for row in rows]
    nearest = {"interpolation": cv2.INTER_NEAREST_EXACT}
    labels = [torch.tensor(cv2.resize(source.label(row), FRAME, **nearest)) for row in rows]
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, STEPS[kind], pct_start=0.1)
    for _ in range(STEPS[kind]):
        picks = rng.integers([len(rows), FRAME[1] - CROP, FRAME[0] - CROP], size=(BATCH, 3))
        crops, masks = (
            torch.stack([frames[row][..., y : y + CROP, x : x + CROP] for row, y, x in picks])
            for frames in (images, labels)
        )
        scores = F.interpolate(logits(network, crops), CROP, mode="bilinear")
        optimiser.zero_grad()
        F.cross_entropy(scores, masks.long(), ignore_index=255).backward()
        optimiser.step()
        rates.step()
    network.save_pretrained(folder)
    if kind == "segformer":
        size = {"width": FRAME[0], "height": FRAME[1]}
        transformers.SegformerImageProcessor(size=size).save_pretrained(folder)
    else:
        card = {"classes": classes, "size": FRAME, **IMAGENET}
        (folder / "raysegda.yaml").write_text(json.dumps(card))


@torch.no_grad()
def largest_difference(kind: str, folder: Path, model: Path, image: np.ndarray) -> float:
    """Between `folder` in its library and `model` here, on a small and a large frame."""
    library = transformers.AutoModelForSemanticSegmentation if kind == "segformer" else smp
    theirs, ours = library.from_pretrained(str(folder)).eval(), api.load_model(model, FP32)
    frames = [cv2.resize(image, size) for size in (FRAME, (1024, 768))]
    return max(
        float((logits(theirs, normalised(frame)[None]) - ours.logits(frame)).abs().max())
        for frame in frames
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    for name in ("source", "target", "val"):
        parser.add_argument(name)
    parser.add_argument("overrides", nargs="*", help="For adapt.")
    parser.add_argument("--only", choices=STEPS)
    options = parser.parse_args()
    image = Dataset(options.val).image(0)
    for kind in [options.only] if options.only else STEPS:
        own, run, back = (options.out / kind / name for name in ("own", "adapt", "back"))
        if not own.exists():
            train(kind, Dataset(options.source), own)
        command = [sys.executable, "-m", "raysegda", "adapt", own, options.target, "--out", run]
        subprocess.run([*command, *options.overrides], check=True, stdout=sys.stderr)
        result = json.loads((run / "result.json").read_text())
        adapted = run / "trials" / result["comparison"]["adapted"]
        api.save_pretrained(adapted, back)
        before, after = (api.evaluate(model, options.val, FP32).miou for model in (own, adapted))
        print(
            f"{kind}: mIoU {before:.1f} to {after:.1f}, chosen: {result['chosen']}. Logits differ "
            f"by {largest_difference(kind, own, own, image):.1e} as given, and by "
            f"{largest_difference(kind, back, adapted, image):.1e} as written back."
        )


if __name__ == "__main__":
    main()
