"""The exports of labelling tools. Each draws the same scene."""

import json

import numpy as np
import pytest
from downloads import save
from pycocotools import mask as coco

from raysegda import api
from raysegda.errors import InputError

WIDTH, HEIGHT = 40, 20
PHOTO = np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
WALL, DOOR = [2, 2, 30, 2, 30, 18, 2, 18], [10, 6, 14, 6, 14, 12, 10, 12]
SCENE = np.zeros((HEIGHT, WIDTH), np.uint8)
SCENE[2:18, 2:30], SCENE[6:12, 10:14] = 1, 2
CLASSES = ["background", "wall", "door"]


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    return tmp_path / "src"


def prepare(src, classes=None, out="out", **options):
    if classes:
        (src.parent / "mine").write_text(classes)
    file = classes and src.parent / "mine"
    return api.prepare("folder", src, src.parent / out, file, **options)


def write_coco(path, annotations, names=("a.jpg",), width=WIDTH):
    categories = [
        {"id": 0, "name": "door", "supercategory": "none"},
        {"id": 7, "name": "door", "supercategory": "door"},
        {"id": 3, "name": "wall", "supercategory": "door"},
    ]
    images = [
        {"id": k, "file_name": name, "width": width, "height": HEIGHT}
        for k, name in enumerate(names)
    ]
    annotations = [{"image_id": 0} | item for item in annotations]
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(content))


def runs(flat):
    return np.diff([0, *np.flatnonzero(np.diff(flat, prepend=False)), flat.size]).tolist()


PACKED = coco.encode(np.asfortranarray(SCENE == 2))["counts"].decode()
OUTLINES = [{"category_id": 7, "segmentation": [DOOR]}, {"category_id": 3, "segmentation": [WALL]}]


@pytest.mark.parametrize("counts", [None, PACKED, runs((SCENE == 2).ravel("F"))])
def test_coco_puts_smaller_shapes_on_top(src, counts):
    crowd = {"iscrowd": 1, "segmentation": {"size": [HEIGHT, WIDTH], "counts": counts}}
    box = {"category_id": 3, "segmentation": [], "bbox": [28, 0, 12, 20]}
    annotations = [OUTLINES[0] | (crowd if counts else {}), OUTLINES[1], box]
    write_coco(src / "_annotations.coco.json", annotations, ["a.jpg", "empty.jpg", "gone.jpg"])
    for name in ("a", "empty", "unlisted"):
        save(src / f"{name}.jpg", PHOTO)
    dataset = prepare(src)[""]
    assert (dataset.manifest.classes, len(dataset)) == (CLASSES, 2)
    assert np.array_equal(
        dataset.label(0), np.where((SCENE == 0) & (np.arange(40) >= 28), 255, SCENE)
    )
    assert not dataset.label(1).any()
    assert {("gone.jpg",), ("unlisted.jpg",)} <= set(map(tuple, dataset.manifest.remarks.values()))


def test_coco_splits_and_a_classes_file_that_merges_names(src):
    for split, photo in {"train": PHOTO, "val": PHOTO[::-1], "test": PHOTO}.items():
        save(src / f"{split}2017/a.png", photo)
        shapes = [] if split == "test" else OUTLINES
        write_coco(src / f"annotations/instances_{split}2017.json", shapes, ["a.png"])
    datasets = prepare(src, "way in = door\nwall\nvoid = background")
    assert np.array_equal(datasets["val"].image(0), PHOTO[::-1])
    assert np.array_equal(datasets["train"].label(0), np.array([255, 1, 0])[SCENE])
    assert not datasets["test"].labelled
    with pytest.raises(InputError, match=r"lacks these labels.*\n  door"):
        prepare(src, "wall\nroof")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"segmentation": [], "bbox": [0, 0, 5, 5]}, "only boxes"),
        ({"category_id": 9}, "category 9 is not listed"),
        ({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "far outside"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 5]}}, "cover 10 of its 800"),
        ({"width": 80}, "at 80×20, but it is 40×20"),
    ],
)
def test_bad_coco_is_refused_with_its_cause(src, change, message):
    save(src / "a.jpg", PHOTO)
    write_coco(src / "a.json", [OUTLINES[0] | change], width=change.get("width", WIDTH))
    with pytest.raises(InputError, match=message):
        prepare(src)


def test_an_empty_export_does_not_make_an_unlabelled_dataset(src):
    save(src / "a.jpg", PHOTO)
    (src / "coco.json").touch()
    with pytest.raises(InputError, match=r"coco\.json is empty"):
        prepare(src)


@pytest.mark.parametrize(("name", "cause"), [("a.geojson", "rio rasterize"), ("a.npy", "no mask")])
def test_labels_of_an_unread_kind_are_named(src, name, cause):
    save(src / "a.jpg", PHOTO)
    (src / name).write_text("{}")
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        prepare(src, labels=name)


def test_outlines_and_masks_need_a_choice(src):
    save(src / "images/a.jpg", PHOTO)
    save(src / "masks/a.png", SCENE)
    write_coco(src / "coco.json", OUTLINES)
    with pytest.raises(InputError, match=r"--labels 'coco.json'\n  --labels 'masks/\*.png'"):
        prepare(src)
    drawn = prepare(src, labels="coco.json")[""]
    masked = prepare(src, "\n".join(CLASSES), "masked", labels="masks")[""]
    assert drawn.manifest.fingerprint == masked.manifest.fingerprint


def test_yolo_takes_names_from_its_yaml_or_the_classes_file(src):
    lines = [
        " ".join(map(str, [number, *(np.reshape(points, (-1, 2)) / (WIDTH, HEIGHT)).ravel()]))
        for number, points in ((1, DOOR), (0, WALL))
    ]
    for split in ("train", "val"):
        save(src / f"images/{split}/a.jpg", PHOTO)
        (src / "labels" / split).mkdir(parents=True)
        (src / f"labels/{split}/a.txt").write_text("\r\n".join(lines))
    save(src / "images/train/b.jpg", PHOTO)
    with pytest.raises(InputError, match="class numbers 0, 1") as caught:
        prepare(src)
    assert np.array_equal(prepare(src, str(caught.value).split("\n\n")[1])["val"].label(0), SCENE)
    with pytest.raises(InputError, match="off by one"):
        prepare(src, "\n".join(CLASSES))
    (src / "data.yaml").write_text("names: [wall, door]")
    for out, classes in {"own": None, "by name": "\n".join(CLASSES)}.items():
        train = prepare(src, classes, out)["train"]
        assert train.manifest.classes == CLASSES
        assert np.array_equal(train.label(0), SCENE) and not train.label(1).any()


def test_cvat_draws_in_z_order(src):
    save(src / "images/deep/a.jpg", PHOTO)
    labels = "".join(
        f"<label><name>{name}</name><type>{kind}</type></label>"
        for name, kind in {"wall": "any", "sunny": "tag", "door": "mask"}.items()
    )
    (src / "annotations.xml").write_text(
        f"""<annotations><meta><task><labels>{labels}</labels></task></meta>
        <image name="deep/a.jpg" width="40" height="20"><tag label="sunny"/>
        <mask label="door" rle="1, 4,1,4,1,4" left="9" top="6" width="5" height="3" z_order="2"/>
        <box label="door" xtl="10.5" ytl="8.5" xbr="13.5" ybr="12.5" rotation="90" z_order="1"/>
        <ellipse label="door" cx="20" cy="10" rx="5" ry="3" z_order="-1"/>
        <polygon label="wall" points="2,2;30,2;30,18;2,18" z_order="0"/>
        <polyline label="door" points="0,0;9,9"/></image></annotations>"""
    )
    dataset = prepare(src)[""]
    assert dataset.manifest.classes == CLASSES
    assert np.array_equal(dataset.label(0), SCENE)


def test_labelme_draws_later_shapes_on_top_with_their_outlines(src):
    save(src / "renamed.jpg", PHOTO)
    shapes = [
        {"label": "wall", "points": [[2, 2], [29, 2], [29, 17], [2, 17]]},
        {"label": "door", "points": [[13, 11], [10, 6]], "shape_type": "rectangle"},
        {"label": "__ignore__", "points": [[35, 0], [39, 19]], "shape_type": "rectangle"},
    ]
    text = json.dumps({"shapes": shapes, "imagePath": "..\\old\\a.jpg"})
    (src / "renamed.json").write_text(text)
    (src.parent / "labels.txt").write_text("__ignore__\n_background_\nwall\ndoor\n")
    assert np.array_equal(prepare(src)[""].label(0), np.where(np.arange(40) >= 35, 255, SCENE))
    (src / "renamed.json").write_text(text[:50])
    with pytest.raises(InputError, match=r"renamed\.json is not a valid"):
        prepare(src)
