"""Where each benchmark dataset keeps its files, and how it encodes its labels."""

from dataclasses import dataclass, field

from raysegda.data.images import VOID
from raysegda.data.masks import Encoding
from raysegda.data.samples import Mismatch

# The id of each of the 19 training classes.
CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
SYNTHIA_IDS = (3, 4, 2, 21, 5, 7, 15, 9, 6, 16, 1, 10, 17, 8, 18, 19, 20, 12, 11)


def _by_id(ids: tuple[int, ...], highest: int, red_channel: bool = False) -> Encoding:
    classes = dict.fromkeys(range(highest + 1), VOID) | {id_: k for k, id_ in enumerate(ids)}
    remedy = (
        f"The download has the ids 0 to {highest}. Use its own file, or, if this one holds "
        "training ids, end its name in _labelTrainIds.png."
    )
    return Encoding(classes, remedy, red_channel=red_channel)


CITYSCAPES = _by_id(CITYSCAPES_IDS, 33)
GTA = _by_id(CITYSCAPES_IDS, 34)
SYNTHIA = _by_id(SYNTHIA_IDS, 22, red_channel=True)
TRAIN_IDS = Encoding(
    {value: value for value in (*range(len(CITYSCAPES_IDS)), VOID)},
    "The download has the training ids 0 to 18, and 255. Use its own file.",
)


@dataclass(frozen=True)
class Layout:
    """Patterns match the end of a path. Where a frame matches several, the first one counts.

    Their groups are `key`, which an image shares with its label, `split` and `condition`.
    """

    example: str
    images: tuple[str, ...]
    labels: tuple[tuple[str, Encoding], ...]
    counts: dict[str, int]  # the official number of images in each split
    mismatch: Mismatch = "refuse"
    # Frames that some official releases ship without their labels.
    may_lack_labels: tuple[str, ...] = ()
    renamed: dict[str, str] = field(default_factory=dict)


KEY = r"(?P<key>[^/]+)"
SPLIT, LABELLED = r"(?P<split>train|val|test)", r"(?P<split>train|val)"
# Reference frames, taken by day or in clear weather, end in _ref_rgb_anon or _rgb_ref_anon.
ANONYMISED = rf"[^/]+/{KEY}(?<!_ref)_rgb_anon\.png"
ADVERSE = r"(?P<condition>fog|night|rain|snow)"
COMPOUND = r"rainy|snowy|cloudy"

LAYOUTS = {
    "cityscapes": Layout(
        "leftImg8bit/train/aachen/aachen_000000_000019_leftImg8bit.png",
        (rf"leftImg8bit/{SPLIT}/[^/]+/{KEY}_leftImg8bit\.png",),
        # The test split's labels hold only the ego vehicle and the border.
        (
            (rf"gtFine/{LABELLED}/[^/]+/{KEY}_gtFine_labelIds\.png", CITYSCAPES),
            (rf"gtFine/{LABELLED}/[^/]+/{KEY}_gtFine_labelTrainIds\.png", TRAIN_IDS),
        ),
        {"train": 2975, "val": 500, "test": 1525},
    ),
    "gta": Layout(
        "images/00001.png",
        (r"images/(?P<key>\d+)\.png",),
        (
            (r"labels/(?P<key>\d+)\.png", GTA),
            (r"labels/(?P<key>\d+)_labelTrainIds\.png", TRAIN_IDS),
        ),
        {"": 24_966},
        mismatch="resize",
    ),
    "synthia": Layout(
        "RGB/0000000.png, unpacked from the .rar file",
        (r"RGB/(?P<key>\d+)\.png",),
        (
            (r"GT/LABELS/(?P<key>\d+)\.png", SYNTHIA),
            (r"GT/LABELS/(?P<key>\d+)_labelTrainIds\.png", TRAIN_IDS),
        ),
        {"": 9400},
    ),
    "darkzurich": Layout(
        "rgb_anon/train/night/GOPR0351/GOPR0351_frame_000001_rgb_anon.png",
        (rf"rgb_anon/(?P<split>(?:train|val|test)/night|train/twilight|train/day)/{ANONYMISED}",),
        ((rf"gt/(?P<split>val/night)/[^/]+/{KEY}_gt_labelTrainIds\.png", TRAIN_IDS),),
        {"train": 2416, "val": 50, "test": 151, "train_twilight": 2920, "train_day": 3041},
        renamed={f"{split}/night": split for split in ("train", "val", "test")}
        | {f"train/{light}": f"train_{light}" for light in ("twilight", "day")},
    ),
    "acdc": Layout(
        "rgb_anon/fog/train/GOPR0475/GOPR0475_frame_000041_rgb_anon.png",
        # DAFormer's instructions copy the files to a tree without the conditions.
        (rf"rgb_anon/{ADVERSE}/{SPLIT}/{ANONYMISED}", rf"rgb_anon/{SPLIT}/{ANONYMISED}"),
        (
            (rf"gt/{ADVERSE}/{LABELLED}/[^/]+/{KEY}_gt_labelTrainIds\.png", TRAIN_IDS),
            (rf"gt/{ADVERSE}/{LABELLED}/[^/]+/{KEY}_gt_labelIds\.png", CITYSCAPES),
            (rf"gt/{LABELLED}/[^/]+/{KEY}_gt_labelTrainIds\.png", TRAIN_IDS),
        ),
        {"train": 1600, "val": 406, "test": 2000},
    ),
    "bdd": Layout(
        "images/10k/train/0004a4c0-d4dff0ad.jpg",
        (rf"10k/{SPLIT}/{KEY}\.jpg", rf"seg/images/{SPLIT}/{KEY}\.jpg"),
        (
            (rf"sem_seg/masks/{LABELLED}/{KEY}\.png", TRAIN_IDS),
            (rf"labels/{LABELLED}/{KEY}_train_id\.png", TRAIN_IDS),
        ),
        {"train": 7000, "val": 1000, "test": 2000},
        mismatch="leave out if turned",
        may_lack_labels=(
            *("3d581db5-2564fb7e", "52e3fd10-c205dec2", "781756b0-61e0a182"),
            *("78ac84ba-07bd30c2", "80a9e37d-e4548ac1", "9342e334-33d167eb"),
        ),
    ),
    "cdriving": Layout(
        "train/compound/rainy/0000f77c-6257be58.jpg",
        # Overcast is the open domain: it is scored, and never trained on.
        (
            rf"(?P<split>train)/compound/(?P<condition>{COMPOUND})/{KEY}\.jpg",
            rf"(?P<split>val)/(?:compound|open)/(?P<condition>{COMPOUND}|overcast)/{KEY}\.jpg",
        ),
        ((rf"(?P<split>val)/(?:compound|open)/\w+/{KEY}_train_id\.png", TRAIN_IDS),),
        {"train": 14_697, "val": 1430},
        mismatch="leave out if turned",
    ),
}
