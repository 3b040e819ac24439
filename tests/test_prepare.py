import json
import os
import shutil

import boto3
import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from downloads import save
from helpers import experiment
from moto.server import ThreadedMotoServer
from PIL import Image

from raysegda import api
from raysegda.data import images, rasters, shards
from raysegda.data.dataset import Dataset
from raysegda.data.frames import Frames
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
    assert (manifest["format_version"], manifest["count"], len(manifest["shards"])) == (2, 3, 2)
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
        "deep: 1 band of uint16, but a: 8-bit RGB or grey",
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


MANY = "\n".join(f"class {number}" for number in range(150))


def with_palette(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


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
        ("ground\ncrack", 255 * BINARY, BINARY),
        ("ground\ncrack = 1", 255 * BINARY, 255 * BINARY),
        ("ground\ncrack", np.where(MASK == 2, 255, MASK), np.where(MASK == 2, 255, MASK)),
        ("ground\ncrack", with_palette(BINARY, [0, 0, 0, 255, 255, 255]), BINARY),
        ("ground\ncrack = 255", with_palette(BINARY, [4, 2, 4, 252, 254, 252]), BINARY),
        (MANY, with_palette(2 * BINARY, [120] * 3 + [180, 9, 9] + [140] * 3), 2 * BINARY),
        ("0,a,70,130,180\n1,b,128,64,128\n2,c,250,170,30\n255,void,0,0,0", COLOURS[MASK], MASK),
        ("0,a,70,130,180\n1,b,128,64,128\n2,c,250,170,30\n255,void,0,0,0", MASK, MASK),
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


@pytest.mark.parametrize("palette", [[255] * 3 + [0] * 3, [0] * 3 + [255] * 3])
def test_black_and_white_palette_among_three_classes_is_ambiguous(folder, palette):
    add(folder, "a", mask=with_palette(BINARY, palette))
    with pytest.raises(InputError, match="could be its greys"):
        prepare(folder)


def test_stray_colour_is_named(folder):
    (folder / "classes.txt").write_text(COLOUR_TABLE)
    add(folder, "a", mask=np.full((20, 30, 3), (70, 130, 181), np.uint8))
    with pytest.raises(InputError, match="holds the colour #4682b5"):
        prepare(folder)


def test_summary_hints_that_void_swallowed_a_class(folder):
    (folder / "classes.txt").write_text("ground\nwall\ncrack")
    add(folder, "a", mask=np.where(MASK == 2, 255, MASK))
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
    assert f"Paired each image NAME{image} with the mask NAME{mask}" in dataset.manifest.remarks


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
            api.prepare("folder", folder / src, folder / out)
        assert not (folder / out).exists()


@pytest.mark.parametrize(
    "name",
    ["contact_sheet.png", "_index.arrow", "manifest.json", "shard-00000.parquet", ".lock",
     "_unfinished/README", "_unfinished/thesis.txt"],
)  # fmt: skip
def test_no_file_of_the_users_is_replaced(folder, name):
    mine = folder / "out" / name
    mine.parent.mkdir(parents=True)
    mine.write_text("{}")
    with pytest.raises(InputError, match=r"from something else|not written by raysegda"):
        prepare(folder)
    assert mine.read_text() == "{}"


@pytest.mark.parametrize("swapped", [("x/a.bmp", "y/a.bmp"), ("x", "y")])
def test_masks_that_swap_names_are_noticed(tmp_path, swapped):
    (tmp_path / "classes.txt").write_text("a\nb")
    for value, name in enumerate("xy"):
        save(tmp_path / f"src/images/{name}/a.png", PIXELS)
        save(tmp_path / f"src/labels/{name}/a.bmp", np.full_like(MASK, value))
        os.utime(tmp_path / f"src/labels/{name}/a.bmp", (1, 1))
    prepare(tmp_path)
    first, second = (tmp_path / "src/labels" / name for name in swapped)
    aside = first.rename(tmp_path / "aside")
    second.rename(first)
    aside.rename(second)
    with pytest.raises(InputError, match="holds a different dataset"):
        prepare(tmp_path)


def test_classes_in_another_order_are_matched_by_name(folder):
    dataset = prepare(folder)
    view = dataset.in_class_order(["road", "traffic light", "sky"])
    expected = np.select([MASK == 1, MASK == 2, MASK == 0], [0, 1, 2], 255)
    assert np.array_equal(Frames(dataset, None).label(0), MASK)
    assert np.array_equal(Frames(view, None).label(0), expected)
    counts = [(expected == k).sum() for k in range(3)]
    assert view.manifest.class_pixels == view.class_pixels_per_image()[0].tolist() == counts
    assert view.manifest.mask_values == [1, 2, 0]
    assert dataset.in_class_order(["road", "sky", "other"]).manifest == dataset.manifest


def test_files_of_which_a_part_would_be_lost_are_refused_with_the_cause(folder):
    deep = PIXELS.astype(np.uint16) * 4
    for name in ("png", "ppm", "tif", "bands", "infrared", "pages", "jpeg", "overview"):
        add(folder, name)
    images, labels = folder / "src/images", folder / "src/labels"
    for name in ("ppm", "tif", "bands", "infrared", "overview"):
        (images / f"{name}.png").unlink()
    for name in ("png", "ppm", "tif"):
        cv2.imwrite(str(images / f"{name}.{name}"), deep)
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite(images / "bands.tif", np.zeros((20, 30, 12), np.int16), **options)
    bands = np.dstack([PIXELS, MASK])
    tifffile.imwrite(images / "infrared.tif", bands, photometric="rgb", extrasamples=[0])
    tifffile.imwrite(images / "overview.tif", PIXELS)
    tifffile.imwrite(images / "overview.tif", PIXELS[::2, ::2], append=True, subfiletype=1)
    for name in ("pages", "jpeg"):
        (labels / f"{name}.png").unlink()
    save(labels / "pages.tif", MASK, save_all=True, append_images=[Image.fromarray(MASK)])
    save(labels / "jpeg.tif", MASK, compression="jpeg")
    with pytest.raises(InputError) as caught:
        prepare(folder)
    for cause in (
        "3 bands of uint16",
        "bands: 12 bands of int16",
        "infrared: 4 bands of uint8",
        "pages.tif has 2 pages",
        "jpeg.tif is a JPEG-compressed TIFF",
    ):
        assert cause in str(caught.value)
    assert "overview.tif" not in str(caught.value)


def test_huge_image_is_refused(folder, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 599)
    monkeypatch.setattr(rasters.base, "MAX_SIDE", 29)
    with pytest.raises(InputError, match="over the limit of 29 pixels a side"):
        prepare(folder)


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
