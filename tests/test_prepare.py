import json
import shutil

import boto3
import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from downloads import save
from helpers import experiment
from moto.server import ThreadedMotoServer
from PIL import Image

from raysegda import api
from raysegda.data import images, shards
from raysegda.data.classes import read_classes
from raysegda.data.dataset import Dataset
from raysegda.data.overview import overview
from raysegda.errors import InputError
from raysegda.runtime import preparing
from raysegda.storage.locks import exclusive

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(20, 30, 3), dtype=np.uint8)
MASK = RNG.choice([0, 1, 2, 255], (20, 30)).astype(np.uint8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "classes.txt").write_text("sky\nroad\ntraffic light\n")
    add(tmp_path, "a")
    return tmp_path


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


def test_every_unusable_file_is_listed_at_once(folder):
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
    add(folder, "clear", mask=np.dstack([0 * PIXELS, MASK]))
    save(folder / "src/images/a.jpg", PIXELS)
    save(folder / "src/images/alone.png", PIXELS)
    save(folder / "src/labels/orphan.png", MASK)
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
        "clear.png has transparent pixels",
        "share the name a",
        "alone.png has no mask",
        "orphan.png has no image",
    ):
        assert cause in str(caught.value)
    with pytest.raises(InputError, match="not a whole prepared dataset"):
        Dataset(folder / "out")


BINARY = (MASK == 1).astype(np.uint8)
COLOURS = np.zeros((256, 3), np.uint8)
COLOURS[:3] = [(70, 130, 180), (128, 64, 128), (250, 170, 30)]
COLOUR_TABLE = "sky = #4682B4\nroad = (128, 64, 128), #010203\nlamp = #faaa1e\nvoid = (0,0,0)"


def optimised(pixels):
    """With a palette in an order of its own, as a PNG optimiser saves it."""
    values, indices = np.unique(pixels.reshape(MASK.size, -1), axis=0, return_inverse=True)
    image = Image.fromarray((len(values) - 1 - indices).reshape(MASK.shape).astype(np.uint8))
    image.putpalette(np.broadcast_to(values[::-1], (len(values), 3)).ravel().tolist())
    return image


@pytest.mark.parametrize(
    ("classes", "mask", "expected"),
    [
        ("ground\ncrack = 255", 255 * BINARY, BINARY),
        ("ground\ncrack = 255", BINARY.astype(bool), BINARY),
        ("ground\ncrack = 255", optimised(255 * BINARY), BINARY),
        ("ground\ncrack", BINARY.astype(bool), BINARY),
        ("a\nb\nc", optimised(MASK), MASK),
        (COLOUR_TABLE, COLOURS[MASK], MASK),
        (COLOUR_TABLE, optimised(COLOURS[MASK]), MASK),
        ("a = 1000\nb = 1001\nc = 1002\nvoid = 1255", MASK + np.uint16(1000), MASK),
        ("rest = 0, 2, 255\nroad = 1\nnot here =", MASK, BINARY),
    ],
)
def test_classes_file_maps_values_and_colours(folder, classes, mask, expected):
    (folder / "classes.txt").write_text(classes)
    add(folder, "a", mask=mask)
    assert np.array_equal(prepare(folder).label(0), expected)


def test_stray_colour_is_named(folder):
    (folder / "classes.txt").write_text(COLOUR_TABLE)
    add(folder, "a", mask=np.full((20, 30, 3), (70, 130, 181), np.uint8))
    with pytest.raises(InputError, match="holds the colour #4682b5"):
        prepare(folder)


def test_summary_hints_that_void_swallowed_a_class(folder):
    (folder / "classes.txt").write_text("ground\ncrack")
    add(folder, "a", mask=255 * BINARY)
    lines = overview(prepare(folder)).lines
    assert {"Sizes: 30×20 (1)", "Never occur: crack"} <= set(lines)
    assert "`crack = 255`" in lines[-1]
    assert Image.open(folder / "out/contact_sheet.png").width > 500


@pytest.mark.parametrize(
    ("image", "mask"),
    [("", "_mask"), ("", ".seg"), ("_leftImg8bit", "_gtFine_labelIds"), ("_sat", "")],
)
def test_common_suffixes_pair_up(tmp_path, image, mask):
    (tmp_path / "classes.txt").write_text("a\nb\nc")
    # The accent is one character in the images' names, and two in the masks'.
    names = {"x_1": "x_1", "x_2_b": "x_2_b", "z/caf\xe9": "z/cafe\u0301"}
    for value, (name, spelt) in enumerate(names.items()):
        save(tmp_path / f"src/images/{name}{image}.png", PIXELS)
        save(tmp_path / f"src/masks/{spelt}{mask}.png", np.full((20, 30), value, np.uint8))
    dataset = prepare(tmp_path)
    assert [dataset.label(row)[0, 0] for row in range(3)] == [0, 1, 2]
    assert dataset.manifest.remarks == {
        f"Paired each image NAME{image} with the mask NAME{mask}": []
    }


def test_interrupted_prepare_continues_and_a_damaged_dataset_is_repaired(folder, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_ROWS", 1)
    for name in "bcd":
        add(folder, name)
    whole = api.prepare("folder", folder / "src", folder / "whole", folder / "classes.txt")[""]
    ran, run, breaks = [], shards.ShardJob.run, [2, 3]

    def counted(job):
        if job.number in breaks:
            raise KeyboardInterrupt
        ran.append(job.number)
        return run(job)

    monkeypatch.setattr(shards.ShardJob, "run", counted)
    with pytest.raises(KeyboardInterrupt):
        prepare(folder)
    with pytest.raises(InputError, match="not a whole prepared dataset"):
        Dataset(folder / "out")
    breaks.clear()
    ran.clear()
    assert prepare(folder).manifest == prepare(folder).manifest == whole.manifest
    assert sorted(ran) == [2, 3]
    (folder / "out/shard-00001.parquet").write_bytes(b"lost")
    assert prepare(folder).problems() == []


def test_shard_of_a_changed_file_is_not_kept(folder):
    save(folder / "src/images/alone.png", PIXELS)
    with pytest.raises(InputError, match="has no mask"):
        prepare(folder)
    (folder / "src/images/alone.png").unlink()
    add(folder, "a", mask=BINARY)
    assert np.array_equal(prepare(folder).label(0), BINARY)


@pytest.mark.ray
def test_ray_data_writes_the_same_dataset_to_an_object_store(folder, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_ROWS", 1)
    add(folder, "b", PIXELS[::-1])
    here = prepare(folder)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        for key, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            monkeypatch.setenv(key, value)
        boto3.client("s3").create_bucket(Bucket="data")
        monkeypatch.setattr(preparing, "RAY_FROM_BYTES", 1)
        there = api.prepare("folder", folder / "src", "s3://data/a", folder / "classes.txt")[""]
        assert (there.manifest, there.problems()) == (here.manifest, [])
        assert np.array_equal(there.image(1), PIXELS[::-1])
    finally:
        server.stop()


def test_nothing_is_written_among_the_source_files(folder):
    for src, out in {"src": "src/labels/shards", "src/images": "src/images/shards"}.items():
        with pytest.raises(InputError, match="among the source files"):
            api.prepare("folder", folder / src, folder / out, folder / "classes.txt")
        assert not (folder / out).exists()


def test_masks_are_never_taken_for_images(folder):
    with pytest.raises(InputError, match="looks like a mask"):
        api.prepare("folder", folder, folder / "out")
    save(folder / "src/images/a_mask.png", MASK)
    with pytest.raises(InputError, match=r"a_mask\.png looks like a mask"):
        api.prepare("folder", folder / "src/images", folder / "out")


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
    assert read_classes(tmp_path / "classes")[0] == ["sky", "road"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"sky\n\nroad", "empty line"),
        (b"\nsky\nroad", "empty line"),
        (b"sky\nsky", "twice"),
        (b"sky, road", "one per line"),
        (b"sky = 1\nroad", "repeats a value"),
        (b"sky = #ff0000\nroad = 3", "mixes colours and numbers"),
        (b"sky = (300, 0, 0)\nroad = #000000", "cannot read"),
        (b"sky = -1\nroad", "cannot read"),
        (b"sky = 128 64 128\nroad = 0 0 0", "Separate"),
        (b"128 128 128 sky\n0 0 0 road", "after an equals sign"),
        (b"sky,0\nroad,1", "after an equals sign"),
        (b"# names\nsky\nroad", "not a class name"),
        ("sky\nroad".encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_classes_file_is_refused(tmp_path, content, message):
    (tmp_path / "classes").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_classes(tmp_path / "classes")
