"""Dice, precision, recall and outlines, and how `evaluate` presents them."""

import base64
import csv
import io
import json
import re
import shutil

import numpy as np
import pytest
from helpers import train_here
from PIL import Image
from scipy import ndimage
from sklearn.metrics import jaccard_score, precision_recall_fscore_support
from typer.testing import CliRunner

from raysegda import api
from raysegda.cli import app
from raysegda.data.dataset import Dataset
from raysegda.data.fonts import draw_text
from raysegda.data.metrics import boundary_scores, confusion_matrix, headline, scores_from
from raysegda.data.scenes import CLASSES
from raysegda.inference.confusion_plot import confusion_plot
from raysegda.inference.evaluation_report import WRONG, error_map

# Each means "road".
SCRIPTS = ["道路", "도로", "みち", "طريق", "सड़क", "ถนน", "дорога", "כביש", "রাস্তা", "መንገድ"]


def random_masks(seed):
    """Of six classes: 4 is only predicted, and 5 is in neither."""
    rng = np.random.default_rng(seed)
    cells = rng.choice(np.array([0, 1, 2, 3, 255], np.uint8), rng.integers(1, 9, 2))
    truth = cells.repeat(rng.integers(1, 9), 0).repeat(rng.integers(1, 9), 1)
    predicted = np.roll(truth, rng.integers(5, size=2), (0, 1))
    noise = (predicted == 255) | (rng.random(truth.shape) < 0.03)
    predicted[noise] = rng.integers(5, size=noise.sum())
    return truth, predicted


def surface_dice(truth, predicted, index):
    masks = truth == index, (predicted == index) & (truth != 255)
    a, b = (mask ^ ndimage.binary_erosion(mask) for mask in masks)
    if not (a.any() and b.any()):
        return 0 if a.any() or b.any() else np.nan
    near = [ndimage.distance_transform_edt(~other)[own] <= 2 for own, other in ((a, b), (b, a))]
    return 100 * np.concatenate(near).mean()


def numbers(by_class):
    return np.array(list(by_class.values()), float)


@pytest.mark.parametrize("seed", range(20))
def test_scores_equal_scikit_learns_and_a_distance_transforms(seed):
    truth, predicted = random_masks(seed)
    scores = scores_from(confusion_matrix(truth, predicted, 6), list("abcdef"), 1)
    pairs = truth[truth != 255], predicted[truth != 255]
    theirs = precision_recall_fscore_support(*pairs, labels=range(6), zero_division=np.nan)
    for ours, expected in zip((scores.precision, scores.recall, scores.dice), theirs, strict=False):
        np.testing.assert_allclose(numbers(ours), 100 * expected)
    assert scores.mdice == scores.main_dice == pytest.approx(100 * np.nanmean(theirs[2]))
    outlines = [surface_dice(truth, predicted, index) for index in range(6)]
    np.testing.assert_allclose(boundary_scores(truth, predicted, 6), outlines)


@pytest.mark.parametrize("order", [1, -1])
def test_two_classes_lead_with_the_foreground(order):
    matrix = np.array([[90, 2], [6, 2]])[::order, ::order]
    scores = scores_from(matrix, ["background", "vessel"][::order], 1)
    assert headline(scores.miou, scores.iou) == "vessel IoU 20.00, Dice 33.33; mIoU 55.92"
    assert scores.main_dice == pytest.approx(100 / 3)


def evaluate(*arguments):
    arguments = ["evaluate", *map(str, arguments)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_each_image_is_scored_and_the_worst_are_shown(source_run, scenes, tmp_path):
    raw = shutil.copytree(scenes / "day", tmp_path / "raw")
    for kind in ("images", "labels"):  # A night scene, which the model has never seen.
        shutil.copy(scenes / f"night/{kind}/0000.png", raw / kind / "=<i>.png")
    dataset = api.prepare("folder", raw, tmp_path / "shards", scenes / "classes.txt")[""]
    files = "--per-image", tmp_path / "a.csv", "--report", tmp_path / "a.html"
    scores = json.loads(evaluate(source_run.path, tmp_path / "shards", "--json", *files))
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    model, outlines = api.load_model(source_run.path), []
    for number, row in enumerate(rows):
        label, mask = dataset.label(number), model.segment(dataset.image(number))
        ious = 100 * jaccard_score(label.ravel(), mask.ravel(), average=None, labels=range(7))
        assert [float(row[f"iou/{name}"]) for name in CLASSES] == pytest.approx(ious)
        outlines.append([surface_dice(label, mask, index) for index in range(7)])
    np.testing.assert_allclose(numbers(scores["boundary"]), np.nanmean(outlines, 0))
    assert [row["name"] for row in rows[-2:]] == ["0011", "'=<i>"]

    page = (tmp_path / "a.html").read_text()
    worst = [row["name"] for row in sorted(rows, key=lambda row: float(row["miou"]))[:8]]
    assert re.findall(r"<h3>(.*?):", page) == ["=&lt;i&gt;", *worst[1:]]
    pictures = [base64.b64decode(text) for text in re.findall(r'base64,([^"]+)', page)]
    assert len(pictures) == 1 + 8 * 4
    wrong = (np.array(Image.open(io.BytesIO(pictures[4]))) == WRONG).all(2).mean()
    assert wrong == pytest.approx((label != mask).mean())


def test_error_map_keeps_an_error_of_one_pixel():
    label = np.zeros((3000, 4000), np.uint8)
    mask = label.copy()
    mask[1234, 567] = 1
    assert (error_map(label, mask) == WRONG).all(2).any()


def test_missed_foreground_comes_first_and_is_named(tiny, scenes, tmp_path):
    (tmp_path / "classes.txt").write_text("background = 0, 1, 2, 3, 4, 5\nperson = 6")
    api.prepare("folder", scenes / "day", tmp_path / "two", tmp_path / "classes.txt")
    settings = {"data.source": str(tmp_path / "two"), "data.val": None, "train.steps": 1}
    model = api.load_model(train_here(tmp_path / "run", "source-only", tiny | settings).path)
    bias = [p for name, p in model.network.named_parameters() if name.endswith("classifier.bias")]
    bias[0].data[0] = 1e6
    model.save(tmp_path / "model.safetensors")
    output = evaluate(tmp_path, tmp_path / "two")
    assert output.index("person") < output.index("background")
    assert "person IoU 0.00, Dice 0.00; mIoU 4" in output
    assert "misses these classes: person" in output


def test_score_on_training_images_is_not_called_held_out(source_run, scenes, tmp_path):
    raw = shutil.copytree(scenes / "val", tmp_path / "raw")
    for kind in ("images", "labels"):
        shutil.copy(scenes / f"day/{kind}/0003.png", raw / kind / "renamed.png")
    api.prepare("folder", raw, tmp_path / "mixed", scenes / "classes.txt")
    for data, seen in [(scenes / "shards/day", 12), (tmp_path / "mixed", 1)]:
        assert f"not held out: the model was trained on {seen} " in evaluate(source_run.path, data)
    assert "held out" not in evaluate(source_run.path, scenes / "shards/val")


def test_classes_in_another_order_score_the_same(source_run, scenes, tmp_path):
    lines = [f"{name} = {value}" for value, name in enumerate(CLASSES)]
    (tmp_path / "classes.txt").write_text("\n".join(reversed(lines)))
    api.prepare("folder", scenes / "val", tmp_path / "shards", tmp_path / "classes.txt")
    assert Dataset(tmp_path / "shards").manifest.classes == CLASSES[::-1]
    ours, plain = (
        api.evaluate(source_run.path, d) for d in (tmp_path / "shards", scenes / "shards/val")
    )
    assert ours.iou == plain.iou


@pytest.mark.filterwarnings("error")  # Matplotlib warns of each letter that no font has.
def test_names_in_any_script_are_drawn():
    scores = scores_from(np.eye(len(SCRIPTS), dtype=int), SCRIPTS, 1)
    for kind, start in {"png": b"\x89PNG", "pdf": b"%PDF", "svg": b"<?xml"}.items():
        assert confusion_plot(scores, kind).startswith(start)
    drawn = set()
    for name in ["", *SCRIPTS]:
        draw_text(page := Image.new("RGB", (100, 20), "white"), (0, 0), name, 14)
        drawn.add(page.tobytes())
    assert len(drawn) == 1 + len(SCRIPTS)
