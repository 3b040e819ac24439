"""Reading a benchmark dataset as it was downloaded, in archives or unpacked or both."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raysegda.config.benchmarks import CITYSCAPES_CLASSES
from raysegda.data.layouts import LAYOUTS, Layout
from raysegda.data.samples import Label, Remarks, Sample, Split
from raysegda.data.sources import SourceFile, files_and_members, portable
from raysegda.errors import InputError


@dataclass(frozen=True)
class Found:
    file: SourceFile
    pattern: int
    condition: str


def read_download(kind: str, root: Path) -> list[Split]:
    """The splits that have images below `root`."""
    layout = LAYOUTS[kind]
    files = [(portable(str(file)), file) for file in files_and_members(root)]
    problems: list[str] = []
    images = _find(files, layout, layout.images, problems)
    labels = _find(files, layout, [pattern for pattern, _ in layout.labels], problems)
    if not images:
        raise InputError(
            f"{root} holds no images of {kind}. Give the folder with its zip files, or with "
            f"files such as {layout.example}."
        )
    splits = [_split(kind, name, images[name], labels[name]) for name in sorted(images)]
    splits[0].problems.extend(problems)
    for name in sorted(name for name in labels if labels[name] and name not in images):
        splits[0].remarks[f"Skipped the split {name}, which has labels but no images"] = []
    return splits


def _find(
    files: list[tuple[str, SourceFile]],
    layout: Layout,
    patterns: Sequence[str],
    problems: list[str],
) -> dict[str, dict[str, Found]]:
    """By split and key. A copy of a file, as in an archive beside its contents, counts once."""
    found: dict[str, dict[str, Found]] = defaultdict(dict)
    for rank, pattern in enumerate(patterns):
        search = re.compile(f"/{pattern}$").search
        for text, file in files:
            if not (match := search(text)):
                continue
            groups = {"split": "", "condition": ""} | match.groupdict()
            split = layout.renamed.get(groups["split"], groups["split"])
            first = found[split].setdefault(groups["key"], Found(file, rank, groups["condition"]))
            if first.pattern == rank and first.file.size != file.size:
                problems.append(
                    f"{first.file} and {file} are the same frame, but differ. Move one away."
                )
    return found


def _split(kind: str, name: str, images: dict[str, Found], labels: dict[str, Found]) -> Split:
    layout = LAYOUTS[kind]
    encodings = [encoding for _, encoding in layout.labels]
    samples, problems = [], []
    remarks: Remarks = defaultdict(list)
    by_condition = any(image.condition for image in images.values())
    for key, image in sorted(images.items(), key=lambda item: (item[1].condition, item[0])):
        mask = labels.get(key)
        if by_condition and not image.condition:
            problems.append(f"{image.file} is in no condition's folder. Put it in one.")
        elif mask or not labels:
            label = Label(mask.file, encodings[mask.pattern], layout.mismatch) if mask else None
            stem = Path(portable(str(image.file))).stem
            samples.append(Sample(stem, image.file, label, image.condition))
        elif key in layout.may_lack_labels:
            remarks["Left out, as this release has no labels for them"].append(key)
        else:
            problems.append(f"{image.file} has no label. Add the rest of the labels' download.")
    if orphans := sorted(labels.keys() - images.keys()):
        remarks["Left out labels that have no image"] = orphans
    title = f"{kind} {name}".strip()
    classes, count = list(CITYSCAPES_CLASSES), layout.counts[name]
    return Split(name, samples, classes, title, count, dict(remarks), problems)
