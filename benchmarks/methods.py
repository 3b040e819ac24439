"""The table of methods in docs/results.md: each method on a ResNet-18, over several seeds.

    OMP_WAIT_POLICY=PASSIVE python benchmarks/methods.py SOURCE TARGET VAL OUT [--methods ...]

Each run is the loop of `raysegda train` on one thread, without Ray. Finished runs are kept.
"""

import argparse
import statistics
from pathlib import Path

import cv2
import torch

from raysegda.config.loading import load_config, parse_overrides
from raysegda.runs.directory import RunDirectory
from raysegda.runs.resolve import resolve
from raysegda.storage.locks import exclusive
from raysegda.train.loop import Loop

METHODS = {
    "source-only": "source-only laptop",
    "dacs": "dacs laptop",
    "daformer": "daformer laptop",
    "mic": "mic laptop",
    "prn": "prn laptop",
    "dtst": "dtst laptop model.init={out}/source-only-{seed}",
    "dtst-source-norms": "dtst laptop model.init={out}/source-only-{seed} model.renormalise=false",
    "prn-keep-noisy": "prn laptop prn.replace_noisy=false",
    "dinov2": "daformer laptop-dinov2 fourier.enabled=true",
}


def score(method: str, seed: int, options: argparse.Namespace) -> float:
    words = [word.format(out=options.out, seed=seed) for word in METHODS[method].split()]
    settings = {f"data.{role}": getattr(options, role) for role in ("source", "target", "val")}
    settings |= {} if "laptop-dinov2" in words else {"model.encoder": "resnet18.a1_in1k"}
    settings |= parse_overrides(word for word in words if "=" in word) | {"seed": seed}
    config = load_config([word for word in words if "=" not in word], settings)
    run = RunDirectory(options.out / f"{method}-{seed}")
    with exclusive(run.path):
        run.claim(resolve(config))
        if not run.result():
            Loop(run, torch.device("cpu")).train()
    miou = run.progress().miou
    assert miou is not None
    return miou


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "target", "val", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    for method in options.methods:
        scores = [score(method, seed, options) for seed in options.seeds]
        spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
        each = ", ".join(f"{value:.1f}" for value in scores)
        print(f"| `{method}` | {statistics.fmean(scores):.1f}{spread} | {each} |", flush=True)


if __name__ == "__main__":
    main()
