"""The files of a user's folder, with what their paths say about them."""

import glob
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from raysegda.data.dataset import INDEX, RECEIPTS
from raysegda.data.images import is_picture
from raysegda.data.sources import SourceFile, is_litter, portable, walk
from raysegda.errors import InputError, suggestion

# As in train, val2017, test_labels, TrainDataset and nnU-Net's imagesTr.
SPLIT = re.compile(
    r"(?<![a-z])(trainval|train|val|test)(?:ing|id|idation)?(?:[-_ ]?(?:data)?set)?"
    r"(?:\d{4}|(\d{1,3}))?(?-i:(?![a-z\d]))|(?-i:(?<=[a-z])(Tr|Ts)$)",
    re.I,
)
SHORT_SPLITS = {"Tr": "train", "Ts": "test"}


def split_in(name: str) -> str:
    """The split that the name of a folder, file or subset speaks of, if any."""
    match = SPLIT.search(name)
    return (SHORT_SPLITS.get(match[3]) or match[1].lower() + (match[2] or "")) if match else ""


@dataclass(frozen=True, order=True)
class Entry:
    path: Path
    shown: str = field(compare=False)  # its path from SRC
    stem: str = field(compare=False)
    split: str = field(compare=False)
    folders: tuple[str, ...] = field(compare=False)  # from SRC, without the split's name

    def __str__(self) -> str:
        return str(self.path)

    @property
    def file(self) -> SourceFile:
        return SourceFile.at(self.path)

    def is_in(self, names: Iterable[str]) -> bool:
        return not {folder.lower() for folder in self.folders}.isdisjoint(names)


class Tree:
    def __init__(self, root: Path, below: Path) -> None:
        """Lists the files in `below`, which is `root` or a folder in it."""
        self.root = root
        paths = walk(below)
        # OUT may lie in SRC, and its contact sheet is no photo.
        ours = {p.parent for p in paths if p.name == INDEX}
        ours |= {p.parent.parent for p in paths if p.parent.name == RECEIPTS}
        paths = [path for path in paths if not ours or ours.isdisjoint(path.parents)]
        folders = {part for p in {p.parent for p in paths} for part in p.relative_to(root).parts}
        # A lone folder such as test_site is no split.
        self._has_splits = len(set(map(split_in, folders)) - {""}) > 1 or any(
            map(SPLIT.fullmatch, folders)
        )
        # In a flat download, every picture's name may tell its split, as train_1.bmp does.
        named = {split_in(path.stem) for path in paths if is_picture(path)}
        self._has_named_splits = not self._has_splits and len(named) > 1 and "" not in named
        self.files = [self._entry(path) for path in paths]
        self.pictures = [entry for entry in self.files if is_picture(entry.path)]

    def _entry(self, path: Path) -> Entry:
        shown = portable(os.path.relpath(path, self.root))
        *folders, name = shown.split("/")
        split = next(filter(None, map(split_in, folders)), "") if self._has_splits else ""
        if split:
            folders = [SPLIT.sub("", folder).strip("-_. ") for folder in folders]
        elif self._has_named_splits:
            split = split_in(Path(name).stem)
        return Entry(path, shown, Path(name).stem, split, tuple(filter(None, folders)))

    def select(self, option: str, where: str | Path) -> list[Entry]:
        """The files in a folder, or in whatever a glob matches."""
        text = str(Path(where).expanduser())
        found = [text] if (self.root / text).exists() else []
        found = found or glob.glob(text, root_dir=self.root, recursive=True)  # noqa: PTH207
        tops = [self.root / name for name in found if not any(map(is_litter, Path(name).parts))]
        paths = {path for top in tops for path in (walk(top) if top.is_dir() else [top])}
        if not paths:
            folders = {entry.shown.rpartition("/")[0] for entry in self.files}
            raise InputError(
                f"{option} {where} matches no file in {self.root}. Give a folder or a quoted glob, "
                f"relative to that.{suggestion(text, folders)}"
            )
        return [self._entry(path) for path in sorted(paths)]

    def passed_over(self, used: set[Entry], others: Iterable[Entry]) -> list[str]:
        """Each unused file, or the topmost folder above it from which nothing is used."""
        busy = {folder for entry in used for folder in _above(entry)}
        places = Counter(
            next((f"{folder}/" for folder in _above(entry) if folder not in busy), entry.shown)
            for entry in others
            if entry not in used
        )
        return sorted(places, key=lambda place: (not place.endswith("/"), place))


def _above(entry: Entry) -> list[str]:
    parts = entry.shown.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]


def common_folder(entries: Iterable[Entry]) -> str:
    """With a slash at its end, or empty if it is SRC."""
    shared = posixpath.commonpath([posixpath.dirname(entry.shown) for entry in entries])
    return f"{shared}/" if shared else ""
