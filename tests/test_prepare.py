import json
import shutil

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import experiment
from PIL import Image

from raysegda import api
from raysegda.data import images, shards
from raysegda.data.classes import read_classes
from raysegda.data.dataset import Dataset
from raysegda.errors import InputError
from raysegda.files import exclusive

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(20, 30, 3), dtype=np.uint8)
MASK = RNG.choice([0, 1, 2, 255], (20, 30)).astype(np.uint8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "classes.txt").write_text("sky\nroad\ntraffic light\n")
    add(tmp_path, "a")
    return tmp_path


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def add(folder, name, image=PIXELS, mask=MASK, suffix=".png", **options):
    save(folder / "src/images" / (name + suffix), image, **options)
    save(folder / "src/labels" / f"{name}.png", mask)


def prepare(folder):
    api.prepare("folder", folder / "src", folder / "out", folder / "classes.txt")
    return Dataset(folder / "out")


def test_shards_are_lossless_parquet_with_true_statistics(folder, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_ROWS", 2)
    add(folder, "b", suffix=".JPG")
    add(folder, "deep/a", PIXELS[:9, :7], MASK[:9, :7])
    dataset = prepare(folder)
    masks = [MASK, MASK, MASK[:9, :7]]
    pixels = [PIXELS, np.asarray(Image.open(folder / "src/images/b.JPG")), PIXELS[:9, :7]]
    for row in range(3):
        assert np.array_equal(dataset.image(row), pixels[row])
        assert np.array_equal(dataset.label(row), masks[row])
    manifest = json.loads((folder / "out/manifest.json").read_text())
    assert (manifest["format_version"], manifest["count"], len(manifest["shards"])) == (1, 3, 2)
    assert manifest["classes"] == ["sky", "road", "traffic light"]
    assert manifest["class_pixels"] == [sum((m == c).sum() for m in masks) for c in range(3)]
    table = pq.read_table(sorted((folder / "out").glob("*.parquet")))
    assert table["name"].to_pylist() == ["a", "b", "deep/a"]


def test_files_as_people_save_them_read_like_clean_ones(folder):
    palette = Image.fromarray(MASK)
    palette.putpalette(RNG.integers(256, size=768).tolist())
    exif = Image.Exif()
    exif[0x0112] = 6
    add(folder, "b", np.dstack([PIXELS, np.full((20, 30), 255, np.uint8)]), palette)
    add(folder, "c", np.rot90(PIXELS), np.dstack([MASK] * 3), exif=exif)
    add(folder, "d.v2", mask=MASK.astype(np.uint16), suffix=".tif")
    add(folder, "grey", PIXELS[..., 0])
    for litter in (
        "images/._a.png",
        "images/.DS_Store",
        "labels/Thumbs.db",
        "images/__MACOSX/a.png",
    ):
        (folder / "src" / litter).parent.mkdir(exist_ok=True)
        (folder / "src" / litter).write_bytes(b"litter")
    dataset = prepare(folder)
    assert len(dataset) == 5
    assert all(np.array_equal(dataset.image(row), PIXELS) for row in range(4))
    assert all(np.array_equal(dataset.label(row), MASK) for row in range(5))
    assert np.array_equal(dataset.image(4), PIXELS[..., [0, 0, 0]])


def test_every_unusable_file_is_listed_at_once_and_nothing_is_left(folder):
    add(folder, "stray", mask=np.full((20, 30), 7, np.uint8))
    add(folder, "size", mask=MASK[:10])
    add(folder, "colour", mask=PIXELS)
    add(folder, "deep", image=MASK.astype(np.uint16) * 200)
    add(folder, "cut")
    cut = folder / "src/images/cut.png"
    cut.write_bytes(cut.read_bytes()[:300])
    add(folder, "wide")
    cv2.imwrite(str(folder / "src/labels/wide.png"), np.ones((20, 30, 3), np.uint16))
    save(folder / "src/images/lossy.png", PIXELS)
    save(folder / "src/labels/lossy.jpg", MASK)
    with pytest.raises(InputError) as caught:
        prepare(folder)
    for cause in (
        "stray.png holds the value 7",
        "size.png is 30×10",
        "colour.png is a colour mask",
        "deep.png has more than 8 bits",
        "cut.png is damaged",
        "wide.png is a 16-bit colour PNG",
        "lossy.jpg is a JPEG",
    ):
        assert cause in str(caught.value)
    assert [path.name for path in (folder / "out").iterdir() if path.name != ".lock"] == []


def test_unpaired_and_doubled_files_are_listed(folder):
    save(folder / "src/images/a.jpg", PIXELS)
    save(folder / "src/images/alone.png", PIXELS)
    save(folder / "src/labels/orphan.png", MASK)
    with pytest.raises(InputError, match=r"(?s)share the name a.*alone.png has no mask.*orphan"):
        prepare(folder)


def test_masks_are_never_taken_for_images(folder):
    with pytest.raises(InputError, match="looks like a mask"):
        api.prepare("folder", folder, folder / "out")


def test_huge_image_is_refused(folder, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 599)
    with pytest.raises(InputError, match="over the limit of 599 pixels"):
        prepare(folder)


def test_labels_need_classes(folder):
    with pytest.raises(InputError, match="--classes"):
        api.prepare("folder", folder / "src", folder / "out")


def test_preparing_again_is_harmless_but_never_replaces_other_data(folder):
    first = prepare(folder).manifest
    assert prepare(folder).manifest == first
    add(folder, "b")
    with pytest.raises(InputError, match="holds a different dataset"):
        prepare(folder)
    Dataset(folder / "out").verify()
    assert Dataset(folder / "out").manifest == first


def test_directory_in_use_is_refused(folder):
    with exclusive(folder / "out"), pytest.raises(InputError, match="in use by another"):
        prepare(folder)


def test_moved_dataset_opens_and_damage_is_named(folder):
    prepare(folder)
    moved = shutil.move(folder / "out", folder / "else where")
    assert np.array_equal(Dataset(moved.as_uri()).image(0), PIXELS)
    shard = moved / "shard-00000.parquet"
    shard.write_bytes(shard.read_bytes().replace(b"IDAT", b"IDAX", 1))
    with pytest.raises(InputError, match=r"shard-00000\.parquet is damaged"):
        Dataset(moved).verify()
    shard.unlink()
    with pytest.raises(InputError, match=r"shard-00000\.parquet is missing"):
        Dataset(moved).verify()
    (moved / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade raysegda"):
        Dataset(moved)


def test_datasets_must_agree_and_the_source_must_be_labelled(folder, tiny):
    prepare(folder)
    with pytest.raises(InputError, match=r"are not those of data\.source"):
        experiment("prn", tiny | {"data.val": folder / "out"})
    with pytest.raises(InputError, match="has no labelled pixels"):
        experiment("prn", tiny | {"data.source": tiny["data.target"]})


@pytest.mark.parametrize("text", ["sky\nroad", "\ufeffsky \r\nroad\t\r\n\r\n", "sky\rroad\xa0\r"])
def test_classes_file_variants(tmp_path, text):
    (tmp_path / "classes").write_bytes(text.encode())
    assert read_classes(tmp_path / "classes") == ["sky", "road"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"sky\n\nroad", "empty line"),
        (b"\nsky\nroad", "empty line"),
        (b"sky\nsky", "twice"),
        (b"sky, road", "one per line"),
        (b"# names\nsky\nroad", "not a class name"),
        ("sky\nroad".encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_classes_file_is_refused(tmp_path, content, message):
    (tmp_path / "classes").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_classes(tmp_path / "classes")
