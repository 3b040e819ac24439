"""The README's picture, from the output of `raysegda demo`.

python benchmarks/picture.py runs/demo docs/demo.png
"""

import sys
from pathlib import Path

from raysegda import api
from raysegda.data.dataset import Dataset
from raysegda.data.sheets import sheet, tile

ROWS = range(2)


def main(demo: Path, picture: Path) -> None:
    day, night = (Dataset(demo / "shards" / split) for split in ("day", "night_val"))
    baseline, adapted = (api.load_model(path) for path in (demo / "trials/baseline-seed0", demo))
    columns = {
        "Source: day, with labels": day.image,
        "Target: night, no labels": night.image,
        "Trained by day alone": lambda row: baseline.segment(night.image(row)),
        "Adapted": lambda row: adapted.segment(night.image(row)),
    }
    tiles = [(title, [tile(read(row)) for row in ROWS]) for title, read in columns.items()]
    picture.write_bytes(sheet(tiles, adapted.classes))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
