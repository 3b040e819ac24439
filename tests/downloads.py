"""Tiny stand-ins for the benchmark datasets, in their official layouts and with their traps."""

import zipfile

import cv2
import numpy as np
from cityscapesscripts.helpers.labels import labels as OFFICIAL_LABELS
from PIL import Image

HEIGHT, WIDTH = 40, 64
# From SYNTHIA's README: its id of each Cityscapes class, by name.
SYNTHIA = {
    "sky": 1, "building": 2, "road": 3, "sidewalk": 4, "fence": 5, "vegetation": 6, "pole": 7,
    "car": 8, "traffic sign": 9, "person": 10, "bicycle": 11, "motorcycle": 12,
    "traffic light": 15, "terrain": 16, "rider": 17, "truck": 18, "bus": 19, "train": 20,
    "wall": 21,
}  # fmt: skip
TRAIN_ID = {label.name: label.trainId for label in OFFICIAL_LABELS if 0 <= label.trainId < 255}


def official_train_ids(ids):
    mask = np.full(ids.shape, 255, np.uint8)
    for label in OFFICIAL_LABELS:
        if 0 <= label.trainId < 255:
            mask[ids == label.id] = label.trainId
    return mask


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def paletted(ids):
    image = Image.fromarray(ids)
    # Colours repeat, as they do in GTA's palette.
    image.putpalette([value for id_ in range(256) for value in (id_ // 2, 64, 128)])
    return image


def zip_up(folder, archive, pattern="*"):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for path in sorted(folder.rglob("*")):
            if path.relative_to(folder).as_posix().startswith(pattern.rstrip("*")):
                file.write(path, path.relative_to(folder))


class Download:
    """`expected` has, by split and image stem, the mask that must come out, or None."""

    def __init__(self, root, kind):
        self.root, self.expected = root, {}
        self.rng = np.random.default_rng(len(kind))
        getattr(self, kind)()

    def image(self, path, size=(HEIGHT, WIDTH)):
        save(self.root / path, self.rng.integers(256, size=(*size, 3), dtype=np.uint8))

    def ids(self, values):
        cells = self.rng.permutation(np.resize(list(values), HEIGHT * WIDTH // 64)).astype(np.uint8)
        return cells.reshape(HEIGHT // 8, -1).repeat(8, 0).repeat(8, 1)

    def train_ids(self, path):
        mask = self.ids([*range(19), 255])
        save(self.root / path, mask)
        return mask

    def frame(self, split, path, mask=None):
        self.image(path)
        self.expected.setdefault(split, {})[(self.root / path).stem] = mask

    def cityscapes(self):
        for split, city in {"train": "aachen", "val": "lindau", "test": "berlin"}.items():
            for number in range(2):
                stem, ids = f"{split}/{city}/{city}_{number:06d}_000019", self.ids(range(34))
                save(self.root / f"gtFine/{stem}_gtFine_labelIds.png", ids)
                self.image(f"gtFine/{stem}_gtFine_color.png")
                mask = official_train_ids(ids)
                save(self.root / f"gtFine/{stem}_gtFine_labelTrainIds.png", mask)
                labelled = mask if split != "test" else None
                self.frame(split, f"leftImg8bit/{stem}_leftImg8bit.png", labelled)
        self.image("leftImg8bit/train_extra/bamberg/bamberg_000000_000019_leftImg8bit.png")
        self.image("leftImg8bit_sequence/val/lindau/lindau_000000_000018_leftImg8bit.png")

    def gta(self):
        for number in (1, 2, 20801):
            ids = self.ids(range(35))
            mask = official_train_ids(ids)
            larger = ids.repeat(2, 0).repeat(2, 1) if number == 20801 else ids
            save(self.root / f"labels/{number:05d}.png", paletted(larger))
            save(self.root / f"labels/{number:05d}_labelTrainIds.png", mask)
            self.frame("", f"images/{number:05d}.png", mask)
        save(self.root / "images/00002.png", np.full((HEIGHT, WIDTH, 3), 255, np.uint8))

    def synthia(self):
        (self.root / "RAND_CITYSCAPES/GT/LABELS").mkdir(parents=True)
        for number, slash in enumerate("/\\"):
            ids = self.ids([id_ for id_ in range(23) if id_ not in (16, 18, 20)])
            bgr = np.dstack([0 * ids, ids + np.uint16(300), ids]).astype(np.uint16)
            name = slash.join(["RAND_CITYSCAPES", "GT", "LABELS", f"{number:07d}.png"])
            cv2.imwrite(str(self.root / name), bgr)
            self.image(f"RAND_CITYSCAPES/GT/COLOR/{number:07d}.png")
            mask = np.full(ids.shape, 255, np.uint8)
            for name, id_ in SYNTHIA.items():
                mask[ids == id_] = TRAIN_ID[name]
            self.frame("", f"RAND_CITYSCAPES/RGB/{number:07d}.png", mask)

    def darkzurich(self):
        folders = {"train": "train/night", "val": "val/night", "test": "test/night"}
        folders |= {"train_day": "train/day", "train_twilight": "train/twilight"}
        for number, (split, folder) in enumerate(folders.items()):
            stem = f"GOPR035{number}/GOPR035{number}_frame_000001"
            mask = None
            if split == "val":
                mask = self.train_ids(f"gt/{folder}/{stem}_gt_labelTrainIds.png")
                save(self.root / f"gt/{folder}/{stem}_gt_invIds.png", self.ids([0, 1]))
            self.frame(split, f"rgb_anon/{folder}/{stem}_rgb_anon.png", mask)
        self.image("rgb_anon/val_ref/day/GOPR0351_ref/GOPR0351_frame_000001_ref_rgb_anon.png")

    def acdc(self):
        for number, condition in enumerate(["fog", "night", "rain", "snow"]):
            for frame, split in enumerate(["train", "val", "test"]):
                stem = f"GOPR04{number}0/GOPR04{number}0_frame_00000{frame}"
                images, mask = "rgb_anon_trainvaltest/rgb_anon", None
                if split != "test":
                    label = f"{split}/{stem}_gt_labelTrainIds.png"
                    mask = self.train_ids(f"gt_trainval/gt/{condition}/{label}")
                    save(self.root / "gt" / label, mask)
                self.frame(split, f"{images}/{condition}/{split}/{stem}_rgb_anon.png", mask)
                self.image(f"{images}/{condition}/{split}_ref/{stem}_rgb_ref_anon.png")
                self.image(f"rgb_anon/{split}/{stem}_rgb_anon.png")

    def bdd(self):
        images, masks = "bdd100k/images/10k", "bdd100k/labels/sem_seg/masks"
        for split in ("train", "val"):
            mask = self.ids([*range(19), 255])
            save(self.root / f"{masks}/{split}/{split}-0.png", paletted(mask))
            self.frame(split, f"{images}/{split}/{split}-0.jpg", mask)
        self.frame("test", f"{images}/test/test-0.jpg")
        self.image(f"{images}/train/3d581db5-2564fb7e.jpg", (WIDTH, HEIGHT))
        self.train_ids(f"{masks}/train/3d581db5-2564fb7e.png")
        self.image(f"{images}/val/80a9e37d-e4548ac1.jpg", (WIDTH, HEIGHT))
        self.train_ids(f"{masks}/val/ff55861e-a06b953c.png")
        self.image("bdd100k/images/100k/train/other.jpg")

    def cdriving(self):
        for weather in ("cloudy", "overcast", "rainy", "snowy"):
            folder = f"{'open' if weather == 'overcast' else 'compound'}/{weather}"
            mask = self.train_ids(f"C-Driving/val/{folder}/{weather}-v_train_id.png")
            self.frame("val", f"C-Driving/val/{folder}/{weather}-v.jpg", mask)
            if weather != "overcast":
                self.frame("train", f"C-Driving/train/{folder}/{weather}-t.jpg")
        for folder in ("open_not_used/overcast", "compound/overcast", "source"):
            self.image(f"C-Driving/train/{folder}/unused.jpg")
