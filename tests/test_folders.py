"""Folders of masks, laid out as people share them."""

import re

import cv2
import numpy as np
import pytest
from downloads import save
from typer.testing import CliRunner

from raysegda import api
from raysegda.cli.app import app
from raysegda.data.overview import overview
from raysegda.errors import InputError

NUMBERS = (3, 12, 21)


def photo(number):
    return np.random.default_rng(number).integers(256, size=(24, 32, 3), dtype=np.uint8)


def mask(number):
    """Class 1 is as wide as the number."""
    return np.tile(np.arange(32) < number, (24, 1)).astype(np.uint8)


def write(root, images, *masks, numbers=NUMBERS, make=mask):
    for number in numbers:
        if images:
            save(root / "src" / images.format(number), photo(number))
        for pattern in masks:
            save(root / "src" / pattern.format(number), make(number))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "classes.txt").write_text("ground\nweed")
    return tmp_path


def prepare(root, out="out", **options):
    return api.prepare("folder", root / "src", root / out, **options)


def assert_paired(dataset, numbers=NUMBERS):
    widths = [int(dataset.label(row)[0].sum()) for row in range(len(dataset))]
    assert sorted(widths) == sorted(numbers)
    for row, number in enumerate(widths):
        assert np.array_equal(dataset.image(row), photo(number))
        assert np.array_equal(dataset.label(row), mask(number))


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/{}_training.tif", "1st_manual/{}_manual1.gif"),
        ("Image_{:02}L.png", "Image_{:02}L_1stHO.png"),
        ("Original/colonoscopy_{}.png", "Ground Truth/mask_{}.png"),
        ("{:03}.bmp", "{:03}.png"),
        ("train_img/{}.png", "train_lab/{}.png"),
        ("img{}.png", "seg{}.png"),
        ("rgb/s{0}_rgb_{0:04}.png", "seg/s{0}_seg_{0}.png"),
        ("case{}/image.png", "case{}/truth.png"),
        ("cam{}/rgb/0.png", "cam{}/seg/0.png"),
        ("a/leftImg8bit/{0}/x{0}_image.png", "a/fine/{0}/x{0}_label.png"),
        ("imagesTr/c_{}_0000.png", "labelsTr/c_{}.png"),
        ("images/{}.png", "images/{}_mask.png"),
    ],
)
def test_masks_are_found_and_paired_under_any_names(root, images, masks):
    write(root, images, masks)
    assert_paired(prepare(root)[""])
    bare = prepare(root, "bare", unlabelled=True)[""]
    assert (len(bare), bare.labelled) == (3, False)


def test_several_candidates_are_listed_and_each_offered_option_works(root):
    write(root, "images/{}.ppm", "1st_manual/{}.ah.ppm")
    write(root, None, "mask/{}.ppm", make=lambda _: 255 * mask(10))
    with pytest.raises(InputError, match="Several sets") as caught:
        prepare(root)
    options = re.findall(r"--labels '(.*)'", str(caught.value))
    assert options == ["1st_manual/*.ah.ppm", "mask/*.ppm"]
    dataset = prepare(root, labels=options[0])[""]
    assert_paired(dataset)
    assert {"Labels from 1st_manual/", "Passed over: mask/"} <= set(overview(dataset).lines)
    arguments = f"prepare folder {root}/src {root}/cli --labels 1st_manual --valid mask"
    assert "Void: 68.75%" in CliRunner().invoke(app, arguments).stdout


def test_two_observers_beside_their_images(root):
    write(root, "Image_{}.png", "Image_{}_1stHO.png", "Image_{}_2ndHO.png")
    with pytest.raises(InputError, match=r"--labels '\*_2ndHO.png'"):
        prepare(root)
    assert_paired(prepare(root, labels="*_1stHO.png")[""])


def test_two_folders_of_photos_need_a_choice(root):
    write(root, "rgb/{}.png", "seg/{}.png")
    write(root, "overlay/{}.jpg")
    with pytest.raises(InputError, match="--images 'rgb/"):
        prepare(root)
    assert_paired(prepare(root, images="rgb")[""])
    with pytest.raises(InputError, match=r"matches no file .* Did you mean rgb"):
        prepare(root, images="rbg")


def test_a_missing_mask_is_not_made_up_from_another_name(root):
    write(root, "images/cat_{}.png", "labels/cat_{}.png")
    write(root, "images/cat_{}.png", "labels/dog_{}.png", numbers=[7])
    with pytest.raises(InputError, match=r"cat_7\.png has no mask"):
        prepare(root)
    (root / "src/images/cat_7.png").unlink()
    assert prepare(root)[""].manifest.remarks["Left out masks that have no image"] == ["dog_7.png"]


@pytest.mark.parametrize(
    ("images", "masks"),
    [("S/images/{}.png", "S/masks/{}.png"), ("img/S/{}.png", "ann/S/{}.png"),
     ("S/{}.png", "S_labels/{}_L.png"), ("S_{}.bmp", "S_{}_anno.bmp")],
)  # fmt: skip
def test_splits_stay_apart(root, images, masks):
    for split, numbers in {"training": (1, 2), "valid": (2, 3, 4)}.items():
        write(root, images.replace("S", split), masks.replace("S", split), numbers=numbers)
    write(root, images.replace("S", "test"))
    datasets = prepare(root)
    assert_paired(datasets["train"], (1, 2))
    assert_paired(datasets["val"], (2, 3, 4))
    assert (len(datasets["test"]), datasets["test"].labelled) == (3, False)


def test_a_split_whose_masks_do_not_pair_is_not_taken_as_unlabelled(root):
    write(root, "train/images/{}.png", "train/labels/{}.png")
    write(root, "val/images/{}.png", "val/truth/9{}.png")
    with pytest.raises(InputError, match=r"val/images/3\.png has no mask"):
        prepare(root)


def test_flat_renderings_with_masks_of_their_own_are_photos(root):
    colours = np.array([(30, 90, 30), (200, 40, 40)], np.uint8)
    write(root, None, "rgb/{}.png", make=lambda number: colours[mask(number)])
    write(root, None, "truth/{}.png")
    dataset = prepare(root)[""]
    assert np.array_equal(dataset.image(0), colours[dataset.label(0)])


def test_voc_has_its_own_colours_and_splits(root):
    colours = np.array([(0, 0, 0), (250, 50, 83)], np.uint8)
    folders = "SegmentationClass/{}.png", "SegmentationObject/{}.png"
    write(root, "JPEGImages/{}.png", *folders, make=lambda number: colours[mask(number)])
    write(root, "JPEGImages/{}.png", numbers=[5])
    (root / "src/labelmap.txt").write_text("# label:rgb\nsoil:0,0,0::\ncrop:250,50,83::\n")
    (lists := root / "src/ImageSets/Segmentation").mkdir(parents=True)
    for name, text in {"train": "3\n12\n", "val": "21\n", "trainval": "3\n12\n21\n"}.items():
        (lists / f"{name}.txt").write_text(text)
    datasets = prepare(root)
    assert_paired(datasets["train"], (3, 12))
    assert_paired(datasets["val"], (21,))
    manifest = datasets["val"].manifest
    assert (manifest.classes, manifest.mask_values) == (
        ["soil", "crop"],
        [(0, 0, 0), (250, 50, 83)],
    )
    assert manifest.remarks["Left out images that have no label"] == ["5.png"]


def test_labels_are_never_dropped_unmentioned_or_taken_for_photos(root):
    write(root, "photos/{}.png")
    (root / "src/notes.json").write_text("[]")
    with pytest.raises(InputError, match=r"Found no labels.*notes\.json"):
        prepare(root, classes=root / "classes.txt")
    assert prepare(root)[""].manifest.remarks["Passed over"] == ["notes.json"]
    write(root, None, "drawn/{}.png")
    with pytest.raises(InputError, match="looks like a mask"):
        api.prepare("folder", root / "src/drawn", root / "drawn")
    flat = api.prepare("folder", root / "src/drawn", root / "drawn", images=".")
    assert len(flat[""]) == 3


@pytest.mark.parametrize(
    ("images", "masks"),
    [("images/{}.png", "truth/{}.png"), ("{}.png", "labels/{}.png"), ("{}.png", "{}_mask.png")],
)
def test_unlabelled_opens_no_label(root, monkeypatch, images, masks):
    write(root, images, masks)
    opened, read = [], type(root).read_bytes
    monkeypatch.setattr(type(root), "read_bytes", lambda path: opened.append(path) or read(path))
    assert len(prepare(root, unlabelled=True)[""]) == 3
    assert root / "src" / images.format(3) in opened
    assert not {root / "src" / masks.format(number) for number in NUMBERS} & set(opened)


@pytest.mark.parametrize(
    "values", [[0, 1, 2], [0, 128, 255], [(0, 0, 0), (1, 2, 3), (200, 0, 0)]], ids=str
)
def test_the_starter_classes_file_works_as_printed(tmp_path, values):
    stored = np.array(values, np.uint8)
    write(tmp_path, "images/{}.png", "labels/{}.png", make=lambda n: stored[mask(n) + mask(2)])
    with pytest.raises(InputError, match="--classes") as caught:
        prepare(tmp_path)
    (tmp_path / "classes.txt").write_text(str(caught.value).split("\n\n")[1])
    assert np.array_equal(prepare(tmp_path)[""].label(0), mask(12) + mask(2))
    (tmp_path / "labels.txt").write_text("x\ny")
    with pytest.raises(InputError, match="class lists differ"):
        prepare(tmp_path)


def soft(number):
    return cv2.GaussianBlur(255 * mask(number), (3, 3), 0)


@pytest.mark.parametrize(("masks", "make"), [("{}.jpg", lambda n: 255 * mask(n)), ("{}.png", soft)])
@pytest.mark.parametrize("classes", ["ground\nweed", "ground = 0\nweed = 255"])
def test_two_class_masks_with_soft_edges_are_thresholded(root, masks, make, classes):
    (root / "classes.txt").write_text(classes)
    write(root, "rgb/{}.png", f"drawn/{masks}", make=make)
    dataset = prepare(root)[""]
    assert_paired(dataset)
    assert any(line.startswith("Thresholded") for line in overview(dataset).lines)


def test_threshold_sets_the_level_and_a_third_class_is_not_swallowed(root):
    (root / "classes.txt").write_text("ground = 0\nweed = 255")
    write(root, "images/{}.png", "labels/{}.jpg", make=lambda n: 100 * mask(n) + 155 * mask(1))
    with pytest.raises(InputError, match=r"12\.jpg is a JPEG.*--threshold"):
        prepare(root)
    assert_paired(prepare(root, threshold=50)[""])
    higher = prepare(root, "high", threshold=200)[""]
    assert higher.manifest.class_pixels[1] == 3 * 24


def test_rare_specks_are_rounded_but_a_recurring_value_is_a_class(root):
    def specked(number):
        values = 128 * mask(number)
        values[0, -1] = 7
        return values

    (root / "classes.txt").write_text("ground = 0\nweed = 128\ncrop = 255")
    write(root, "{}.bmp", "{}.png", numbers=range(1, 11), make=lambda n: 128 * mask(n))
    write(root, None, "{}.png", numbers=[1], make=specked)
    assert_paired(prepare(root)[""], range(1, 11))
    write(root, None, "{}.png", numbers=[2], make=specked)
    with pytest.raises(InputError, match="may be a class"):
        prepare(root, "again")
