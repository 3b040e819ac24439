"""Which mask belongs to which image."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from raysegda.data.tree import SPLIT, Entry, common_folder
from raysegda.errors import refuse

# What a name may have around the part that it shares: mask_3, 21_manual1, x_gtFine_labelIds.
PREFIX_END = re.compile(r"(?<=[-_. ])(?=.)|(?<=\D)(?=\d)")
SUFFIX_START = re.compile(r"(?<=.)(?=[-_. ].)|(?<=\d)(?=[^\W\d])")
AFFIXES_TRIED = 4

Form = tuple[str, str]  # a prefix and a suffix
Keys = dict[Hashable, list[Entry]]


@dataclass(frozen=True)
class Match:
    """The images of one folder, with the masks of one folder and one way of naming."""

    pairs: list[tuple[Entry, Entry]]
    rule: str  # for the summary; empty if the names are equal
    mask_form: Form
    candidates: list[Entry]  # all the images that might have had such a mask

    def where(self, masks: bool) -> str:
        """As the value of --labels, or of --images."""
        entries = [pair[masks] for pair in self.pairs]
        prefix, suffix = self.mask_form if masks else ("", "")
        folder, endings = common_folder(entries), {entry.path.suffix for entry in entries}
        deeper = "**/" * any("/" in entry.shown.removeprefix(folder) for entry in entries)
        folder = SPLIT.sub("*", folder) if entries[0].split else folder
        return f"'{folder}{deeper}{prefix}*{suffix}{endings.pop() if len(endings) == 1 else '.*'}'"


def grouped[K: Hashable](
    entries: Iterable[Entry], key: Callable[[Entry], K]
) -> dict[K, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return dict(groups)


class _Names:
    """Files by the part of their path that they may share with their partner."""

    def __init__(self, entries: list[Entry], shared_folders: set[str]) -> None:
        self.entries, self._shared = entries, shared_folders
        self._keys: dict[Form, Keys] = {}

    def _place(self, entry: Entry) -> tuple[str, ...]:
        return tuple(folder for folder in entry.folders if folder in self._shared)

    def keys(self, form: Form) -> Keys:
        if form not in self._keys:
            fits = re.compile("(.+)".join(map(re.escape, form)), re.S).fullmatch
            cores = {entry: match[1] for entry in self.entries if (match := fits(entry.stem))}
            self._keys[form] = grouped(cores, lambda entry: (self._place(entry), cores[entry]))
        return self._keys[form]

    @cached_property
    def numbers(self) -> Keys:
        return grouped(
            self.entries, lambda e: (self._place(e), *map(int, re.findall(r"\d+", e.stem)))
        )

    @cached_property
    def forms(self) -> list[Form]:
        """The shortest first. An affix that is only a number may be part of the name."""
        stems = [entry.stem for entry in self.entries]
        prefixes = Counter(s[: cut.start()] for s in stems for cut in PREFIX_END.finditer(s))
        suffixes = Counter(s[cut.start() :] for s in stems for cut in SUFFIX_START.finditer(s))
        starts = [p for p, _ in prefixes.most_common() if not re.search(r"\d", p)]
        ends = [
            suffix
            for suffix, count in suffixes.most_common()
            if re.search(r"[^\W\d_]", suffix) or count == len(stems) > 1
        ]
        forms = product(["", *starts[:AFFIXES_TRIED]], ["", *ends[:AFFIXES_TRIED]])
        return sorted(forms, key=lambda form: len("".join(form)))


def _pairs(images: Keys, masks: Keys) -> list[tuple[Entry, Entry]]:
    return [p for key in images.keys() & masks.keys() for p in product(images[key], masks[key])]


def _same_numbers(images: _Names, masks: _Names) -> bool:
    """Whether folders and numbers alone pair every file with exactly one other."""
    return (
        len(images.entries) == len(masks.entries) == len(images.numbers)
        and ((),) not in images.numbers
        and images.numbers.keys() == masks.numbers.keys()
    )


def _by_name(images: _Names, masks: _Names) -> Iterator[Match]:
    """The way of naming that pairs the most, then any other that the masks left over have."""
    plain = ("", "")
    equal = _pairs(images.keys(plain), masks.keys(plain))
    if len(equal) == len(masks.entries):
        yield Match(equal, "", plain, images.entries)
        return
    most = [f for f in images.forms if 2 * len(images.keys(f)) > len(images.keys(plain))]
    options = {
        forms: images.keys(forms[0]).keys() & masks.keys(forms[1]).keys()
        for forms in product(most, masks.forms)
    }
    ranked = sorted(options, key=lambda forms: -len(options[forms]))
    if not equal and len(options[ranked[0]]) < len(images.entries) and _same_numbers(images, masks):
        rule = "Paired each image with the mask that has its folder and the numbers in its name"
        yield Match(_pairs(images.numbers, masks.numbers), rule, plain, images.entries)
        return
    taken: set[Entry] = set()
    for forms in (forms for forms in ranked if forms[0] == ranked[0][0]):
        pairs = _pairs(images.keys(forms[0]), masks.keys(forms[1]))
        if pairs := [pair for pair in pairs if pair[1] not in taken]:
            taken.update(mask for _, mask in pairs)
            rule = "Paired each image {} with the mask {}".format(*map("NAME".join, forms))
            yield Match(pairs, "" if forms == (plain, plain) else rule, forms[1], images.entries)


def matches(images: list[Entry], masks: list[Entry]) -> list[Match]:
    """Every way in which some of the masks go with some of the images, the largest first."""
    both_split = any(e.split for e in images) and any(e.split for e in masks)
    masks_of = grouped(masks, lambda entry: entry.split if both_split else "")
    found = [
        match
        for split, own in grouped(images, lambda entry: entry.split if both_split else "").items()
        for match in _within_split(own, masks_of.get(split, []))
    ]
    return sorted(found, key=lambda match: -len(match.pairs))


def _within_split(images: list[Entry], masks: list[Entry]) -> Iterator[Match]:
    """A folder name on both sides, such as a city's, places a pair. Any other sets files apart."""
    shared = {f for e in images for f in e.folders} & {f for e in masks for f in e.folders}

    def own(entry: Entry) -> tuple[str, ...]:
        return tuple(folder for folder in entry.folders if folder not in shared)

    image_sets = [_Names(e, shared) for e in grouped(images, lambda e: own(e)[:1]).values()]
    mask_sets = [_Names(e, shared) for e in grouped(masks, own).values()]
    for image_set, mask_set in product(image_sets, mask_sets):
        yield from _by_name(image_set, mask_set)


def unambiguous(found: list[Match], option: str) -> list[Match]:
    """Refuses matches that compete for images or for masks. `option` chooses the masks."""
    kept: list[Match] = []
    owners: dict[Entry, Match] = {}
    choices: dict[str, None] = {}
    for match in found:
        entries = [entry for pair in match.pairs for entry in pair]
        contested = next((k for k, entry in enumerate(entries) if entry in owners), None)
        if contested is None:
            kept.append(match)
            owners |= dict.fromkeys(entries, match)
        # One picture, such as a legend, may have a fitting name by chance.
        elif len(match.pairs) > 1 or len(owners[entries[contested]].pairs) < 5:
            masks = contested % 2 == 0
            for rival in (owners[entries[contested]], match):
                choices[f"{option if masks else '--images'} {rival.where(masks)}"] = None
    refuse(
        "Several sets of files fit the same partners. Choose one with its option. Masks of the "
        "field of view go in --valid.",
        sorted(choices),
    )
    return kept
