"""The table of target labels in docs/results.md: none, an eighth, or all of them.

    python benchmarks/labels.py OUT --shift NAME SOURCE TARGET VAL LABELLED CLASSES [--shift ...]

LABELLED is a folder with TARGET's images/ and their labels/, and CLASSES its classes file. The
other three are prepared datasets. The runs are those of methods.py, with seed 0.
"""

import argparse
import random
import statistics
from pathlib import Path

from methods import measure, on_one_thread, run_of

from raysegda import api


def score(method: str, shift: list[str], names: list[str], tag: str, out: Path) -> float:
    """With the labels of the images of these names."""
    *run, labelled, classes = shift
    chosen = out / run[0] / "labelled" / tag
    for file in Path(labelled).resolve().glob("*/*"):
        link = chosen / "files" / file.parent.name / file.name
        if file.stem in names and not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    api.prepare("folder", chosen / "files", chosen / "shards", classes)
    return measure(f"{method} data.labelled={chosen / 'shards'}", run, 0, out)["score"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shift", nargs=6, action="append", required=True)
    parser.add_argument("--method", default="self-training")
    options = parser.parse_args()
    on_one_thread()
    print(
        "| Shift | An eighth | No labels | Random | Suggested | All |", "|---" * 6 + "|", sep="\n"
    )
    for shift in options.shift:
        name, _, target, _, labelled, _ = shift
        names = sorted(file.stem for file in Path(labelled, "images").iterdir())
        count, method, out = max(round(len(names) / 8), 1), options.method, options.out
        none = measure(method, shift[:4], 0, out)["score"]
        model = run_of(method, name, 0, out).path
        suggested = api.suggest(model, target, count, out / name / "suggested").names
        order = random.Random(0).sample(names, len(names))
        draws = [score(method, shift, order[i::3][:count], f"random{i}", out) for i in range(3)]
        cells = [
            f"{count} of {len(names)}",
            f"{none:.1f}",
            f"{statistics.fmean(draws):.1f} ({', '.join(f'{one:.1f}' for one in draws)})",
            f"{score(method, shift, suggested, 'suggested', out):.1f}",
            f"{score(method, shift, names, 'all', out):.1f}",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
