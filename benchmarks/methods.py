"""The tables of methods in docs/results.md: each method on each shift, over paired seeds.

    python benchmarks/methods.py OUT --shift NAME SOURCE TARGET VAL [--shift ...]
        --method self-training --method "prn-plus" [--method "PRESET KEY=VALUE ..."]

The datasets are prepared ones. Each run is the loop of `raysegda train` at `laptop` size, in fp32,
on one thread and without Ray. It is planned for this machine's CPU, and runs on a GPU if there is
one. In a method, {shift} and {seed} stand for the run's own. Finished runs are kept.
"""

import argparse
import json
import re
import statistics
from pathlib import Path

import cv2
import numpy as np
import torch

from raysegda.config.loading import load_config, parse_overrides
from raysegda.data.frames import Frames
from raysegda.data.images import VOID
from raysegda.models.devices import best_device
from raysegda.models.layers import as_images
from raysegda.parts.base import evaluating
from raysegda.parts.pixels import nearest
from raysegda.runs.directory import RunDirectory
from raysegda.runs.resolve import resolve
from raysegda.storage.locks import exclusive
from raysegda.train.learner import Learner
from raysegda.train.loop import Loop

SMALL_SHARE = 0.1


@torch.no_grad()
def audit(learner: Learner) -> dict[str, float]:
    """PRN against the validation labels, once training is over.

    The percentage of pixels that the teacher's and the refined labels have right; and how many
    times more often than by chance a flagged pixel is wrong, among all and in small classes.
    """
    context, columns = learner.context, []
    frames = Frames(context.plan.dataset("val"), learner.config.data.target_size)
    with evaluating(learner), context.autocast():
        for row in range(len(frames)):
            frame = frames.image(row)
            tokens = context.token_cache and context.token_cache(frame)
            images = as_images(torch.tensor(frame, device=learner.device)[None])
            output = context.teacher()(images, tokens)
            refined, noisy = learner.parts["prn"].refine(output)
            true = nearest(torch.tensor(frames.label(row))[None], noisy.shape[-2:])
            maps = true, output.logits.argmax(1), refined.argmax(1), noisy
            columns.append([one.cpu()[true != VOID].byte().numpy() for one in maps])
    true, teacher, refined, noisy = map(np.concatenate, zip(*columns, strict=True))
    wrong, noisy = teacher != true, noisy.astype(bool)
    small = (np.bincount(true, minlength=VOID) < SMALL_SHARE * len(true))[teacher]
    return {
        "teacher": 100 * float(np.mean(~wrong)),
        "refined": 100 * float(np.mean(refined == true)),
        "lift": float(wrong[noisy].mean() / wrong.mean()),
        "lift in small classes": float(wrong[noisy & small].mean() / wrong[small].mean()),
    }


def on_one_thread() -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)


def run_of(method: str, shift: str, seed: int, out: Path) -> RunDirectory:
    return RunDirectory(out / shift / re.sub(r"[ /]", "_", method) / str(seed))


def measure(method: str, shift: list[str], seed: int, out: Path) -> dict[str, float]:
    name, *datasets = shift
    words = method.format(shift=name, seed=seed).split()
    settings = dict(zip(("data.source", "data.target", "data.val"), datasets, strict=True))
    settings |= {"seed": seed, "train.evaluate_every": 10**6}
    settings |= {"train.device": "cpu", "train.precision": "fp32"}
    settings |= parse_overrides(word for word in words if "=" in word)
    config = load_config([*(word for word in words if "=" not in word), "laptop"], settings)
    run = run_of(method, name, seed, out)
    record = run.path.with_suffix(".json")
    if not record.exists():
        with exclusive(run.path):
            run.claim(resolve(config))
            loop = Loop(run, best_device())
            loop.train()
        last = run.records()[-1].metrics
        found = {"score": last["val/dice" if len(loop.learner.classes) == 2 else "val/miou"]}
        record.write_text(json.dumps(found | (audit(loop.learner) if config.prn.enabled else {})))
    return json.loads(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shift", nargs=4, action="append", required=True)
    parser.add_argument("--method", action="append", required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    on_one_thread()
    for shift in options.shift:
        for method in options.method:
            runs = [measure(method, shift, seed, options.out) for seed in options.seeds]
            scores = [run.pop("score") for run in runs]
            spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
            cells = [shift[0], f"`{method}`", f"{statistics.fmean(scores):.1f}{spread}"]
            cells += [f"{key} {statistics.fmean(run[key] for run in runs):.2f}" for key in runs[0]]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
