"""`evaluate` and `predict`: the scorer, the views, the files written and the submissions."""

import csv
import io
import json
import shutil
import zipfile
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
from downloads import Download, official_train_ids, save
from helpers import FORMATS, needs_genuine_files, train_here
from PIL import Image
from typer.testing import CliRunner

from raysegda import api
from raysegda.cli import app
from raysegda.config.benchmarks import CITYSCAPES_CLASSES
from raysegda.config.inference import Inference
from raysegda.data.dataset import Dataset
from raysegda.data.layouts import CITYSCAPES_IDS
from raysegda.data.prefetch import ahead
from raysegda.data.scenes import CLASSES
from raysegda.errors import InputError
from raysegda.inference import submission
from raysegda.inference.prediction import find_pictures
from raysegda.models.upsampling import upsampled_argmax
from raysegda.train.evaluation import evaluate


@pytest.fixture(scope="module")
def street_model(tiny, tmp_path_factory):
    """A model with the Cityscapes classes."""
    folder = tmp_path_factory.mktemp("street")
    api.prepare("gta", Download(folder / "raw", "gta").root, folder / "gta")
    settings = {"data.source": folder / "gta", "data.val": None, "data.target_size": [128, 64]}
    return train_here(folder / "run", "source-only", tiny | settings).path


def generated_labels():
    rng = np.random.default_rng(0)
    return [rng.integers(34, size=(9, 12), dtype=np.uint8).repeat(9, 0).repeat(9, 1) for _ in "abc"]


def genuine_labels():
    return [np.array(Image.open(p)) for p in sorted(FORMATS.glob("cityscapes_val_labels/*.png"))]


@pytest.mark.parametrize(
    ("labels", "absent"),
    [
        (generated_labels, (28, 31)),
        pytest.param(genuine_labels, (), marks=needs_genuine_files),
        pytest.param(genuine_labels, (28, 31), marks=needs_genuine_files),
    ],
)
def test_iou_equals_the_official_scorer(labels, absent, street_model, tmp_path, monkeypatch):
    """With `absent`, bus is predicted but never labelled, and train is neither."""
    rng, masks, files = np.random.default_rng(0), [], []
    for number, ids in enumerate(labels()):
        ids = ids[::2, ::2] if absent else ids
        ids[np.isin(ids, absent)] = 0
        mask = np.roll(official_train_ids(ids), (3, 7), (0, 1))
        noise = (mask == 255) | (rng.random(mask.shape) < 0.02)
        mask[noise] = rng.integers(16, size=noise.sum())
        stem = f"val/x/x_{number:06d}_000019"
        files.append((tmp_path / f"{number}.png", tmp_path / f"gtFine/{stem}_gtFine_labelIds.png"))
        save(files[-1][0], np.array(CITYSCAPES_IDS, np.uint8)[mask], compress_level=1)
        save(files[-1][1], ids, compress_level=1)
        save(tmp_path / f"leftImg8bit/{stem}_leftImg8bit.png", ids, compress_level=1)
        masks.append(mask)
    model, coming = api.load_model(street_model), iter(masks)
    model.segment = lambda image: next(coming)
    ours = evaluate(model, api.prepare("cityscapes", tmp_path, tmp_path / "out")["val"])

    for key, value in {"evalInstLevelScore": False, "quiet": True, "JSONOutput": False}.items():
        monkeypatch.setattr(official.args, key, value)
    monkeypatch.setattr(official.args, "exportFile", str(tmp_path / "scores.json"))
    predictions, truths = ([str(pair[side]) for pair in files] for side in (0, 1))
    theirs = official.evaluateImgLists(predictions, truths, official.args)
    for name in CITYSCAPES_CLASSES:
        value = np.nan if ours.iou[name] is None else ours.iou[name] / 100
        assert value == pytest.approx(theirs["classScores"][name], abs=1e-12, nan_ok=True)
    assert ours.miou / 100 == pytest.approx(theirs["averageScoreClasses"], abs=1e-12)
    assert ours.left_out == (["train"] if absent else [])
    assert (ours.iou["bus"] == 0) == bool(absent)
    thirteen = [0, 1, 2, 6, 7, 8, 10, 11, 12, 13, 15, 17, 18]
    for name, kept in {"synthia13": thirteen, "synthia16": [*thirteen, 3, 4, 5]}.items():
        mean = np.mean([ours.iou[CITYSCAPES_CLASSES[k]] for k in kept])
        assert ours.subsets[name] == pytest.approx(mean)


@pytest.mark.parametrize("seed", range(12))
def test_upsampled_argmax_is_the_plain_one(seed):
    rng, corners = np.random.default_rng(seed), bool(seed % 2)
    logits = torch.from_numpy(rng.normal(size=rng.integers((2, 1, 1), 25)).astype(np.float32))
    size = rng.integers(1, 120, 2).tolist()
    plain = F.interpolate(logits[None], size, mode="bilinear", align_corners=corners)[0]
    chosen = plain.gather(0, upsampled_argmax(logits, size, corners).long()[None])[0]
    torch.testing.assert_close(chosen, plain.amax(0), rtol=0, atol=1e-5)


def test_flip_and_scales_average_probabilities(source_run, tiny):
    image = Dataset(tiny["data.source"]).image(0)
    height, width, _ = image.shape
    model = api.load_model(source_run.path, Inference(flip=True, scales=[1.0, 0.5]))
    total = 0
    for frame in (image, cv2.resize(image, (width // 2, height // 2))):
        for dims in ([], [3]):
            pixels = torch.tensor(frame).permute(2, 0, 1)[None].flip(dims) / 255
            logits = F.interpolate(model.network(pixels).logits, (height, width), mode="bilinear")
            total += logits.softmax(1).flip(dims)
    mask = model.segment(image)
    assert (mask != total[0].argmax(0).numpy()).mean() < 1e-3
    assert (mask != replace(model, inference=Inference()).segment(image)).mean() > 1e-2


def test_evaluate_takes_its_options_and_names_what_it_scored(source_run, tiny, tmp_path):
    def run(*options):
        arguments = ["evaluate", source_run.path, tiny["data.source"], *options]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    def miou(*options):
        return json.loads(run("--json", *options))["miou"]

    assert f"12 images of {tiny['data.source']}" in run("--plot", tmp_path / "new/matrix.png")
    assert Image.open(tmp_path / "new/matrix.png").width > 300
    assert miou("--window", "whole") == miou()
    assert miou("--window", "4096") == pytest.approx(miou(), abs=1e-2)
    options = [["--window", "64x48"], ["--flip"], ["--scales", "1,1.5"], ["--precision", "bf16"]]
    assert len({miou(), *(miou(*option) for option in options)}) == 5
    for option, message in {
        "--scales=0": "scales",
        "--window=big": "window",
        "--plot=a": "png",
    }.items():
        with pytest.raises(InputError, match=message):
            run(option)


def test_predict_takes_files_folders_and_datasets(source_run, scenes, tmp_path):
    files = sorted((scenes / "val/images").iterdir())
    inputs = {"files": files, "folder": scenes / "val", "dataset": scenes / "shards/val"}
    written = []
    for name, images in inputs.items():
        masks = api.predict(source_run.path, images, tmp_path / name, overlays=True).masks
        written.append({path.name: path.read_bytes() for path in masks})
    assert written[0] == written[1] == written[2]
    assert list(written[0]) == [f"{path.stem}.png" for path in files]
    assert (
        Image.open(tmp_path / f"dataset/overlays/{files[0].stem}.jpg").size
        == Image.open(files[0]).size
    )


def test_predict_does_the_good_images_and_lists_the_bad(source_run, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    Image.new("L", (50, 40)).save(tmp_path / "in/deep/grey.v1.jpg")
    (tmp_path / "in/bad.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"(?s)Wrote 1 masks.*bad\.png"):
        api.predict(source_run.path, tmp_path / "in", tmp_path / "out")
    assert np.asarray(Image.open(tmp_path / "out/grey.v1.png")).shape == (40, 50)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("images", "out", "moved"),
    [
        ("ds/images", "ds/masks", "labels"),
        ("ds/images", "truth", "labels"),
        ("shards", "ds/photos", "images"),
        ("shards", "out", "labels"),
    ],
)
@pytest.mark.parametrize("library", ["pillow", "opencv"])
def test_predict_replaces_no_label_or_photo(
    images, out, moved, library, source_run, scenes, tmp_path
):
    shutil.copytree(scenes / "val", tmp_path / "ds")
    shutil.copytree(scenes / "shards/val", tmp_path / "shards")
    folder = shutil.copytree(tmp_path / "ds" / moved, tmp_path / out)
    for path in folder.iterdir() if library == "opencv" else []:
        cv2.imwrite(path, cv2.imread(path, cv2.IMREAD_UNCHANGED))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"(?s)overwritten.*0004\.png is not one of raysegda's"):
        api.predict(source_run.path, tmp_path / images, tmp_path / out)
    assert contents(tmp_path) == before


def test_predict_mixes_no_masks_with_images_or_each_other(source_run, scenes, tmp_path):
    with pytest.raises(InputError, match="holds some of the images"):
        api.predict(source_run.path, scenes / "val/images", scenes / "val/images")
    with pytest.raises(InputError, match="share the name 0000"):
        api.predict(source_run.path, scenes, tmp_path)


@pytest.mark.parametrize("name", ["0001.png", "overlays/0001.jpg", "legend.csv"])
def test_predict_replaces_its_own_files_until_they_are_edited(name, source_run, scenes, tmp_path):
    photos = shutil.copytree(scenes / "val/images", tmp_path / "photos")

    def predict(**views):
        out = photos / "predicted"
        masks = api.predict(source_run.path, photos, out, Inference(**views), overlays=True).masks
        return [path.read_bytes() for path in masks]

    first, second = predict(), predict(flip=True)
    assert len(first) == len(second) == 5
    assert first != second
    (photos / "predicted" / name).write_bytes(first[0])
    before = contents(photos)
    with pytest.raises(InputError, match=f"{name} has changed since"):
        predict()
    assert contents(photos) == before


@pytest.mark.parametrize(
    ("option", "name"), [("plot", "a.png"), ("per_image", "a.csv"), ("report", "a.html")]
)
def test_evaluate_replaces_only_its_own_files(option, name, source_run, scenes, tmp_path):
    written = set()
    for split in ("val", "night"):
        api.evaluate(source_run.path, scenes / "shards" / split, **{option: tmp_path / name})
        written.add((tmp_path / name).read_bytes())
    assert len(written) == 2
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        api.evaluate("no model is needed", scenes / "shards/val", **{option: tmp_path / name})
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("flip", [False, True])
def test_confidence_is_the_probability_of_the_chosen_class(flip, source_run, scenes, tmp_path):
    file = scenes / "val/images/0000.png"
    api.predict(source_run.path, file, tmp_path, Inference(flip=flip), confidence=True)
    network, views = api.load_model(source_run.path).network, []
    for dims in [[], [3]][: 1 + flip]:
        pixels = torch.tensor(np.array(Image.open(file))).permute(2, 0, 1)[None].flip(dims) / 255
        logits = F.interpolate(network(pixels).logits, pixels.shape[2:], mode="bilinear")
        views.append(logits.softmax(1).flip(dims)[0].detach())
    mask, confidence = (np.array(Image.open(tmp_path / f / file.name)) for f in ("", "confidence"))
    chosen = torch.stack(views).mean(0).gather(0, torch.tensor(mask).long()[None])[0]
    assert np.abs(confidence - 255 * chosen.numpy()).max() < 0.51


@pytest.mark.parametrize("kind", ["8 bits", "16 bits", "colours"])
def test_masks_take_the_datasets_own_values(kind, source_run, scenes, tmp_path):
    count = len(CLASSES)
    values = {
        "8 bits": np.arange(count, dtype=np.uint8) * 30 + 5,
        "16 bits": np.arange(count, dtype=np.uint16) * 1000,
        "colours": np.random.default_rng(0).integers(256, size=(count, 3), dtype=np.uint8),
    }[kind]
    shown = [f"#{v.tobytes().hex()}" if v.ndim else str(v) for v in values]
    lines = [f"{name} = {value}" for name, value in zip(CLASSES, shown, strict=True)]
    (tmp_path / "classes.txt").write_text("\n".join(reversed(lines)))
    raw = shutil.copytree(scenes / "val", tmp_path / "raw")
    for path in (raw / "labels").iterdir():
        save(path, values[np.array(Image.open(path))])
    api.prepare("folder", raw, tmp_path / "shards", tmp_path / "classes.txt")
    plain = api.predict(source_run.path, raw, tmp_path / "plain").masks
    own = api.predict(source_run.path, raw, tmp_path / "own", values=tmp_path / "shards").masks
    for indices, mask in zip(plain, own, strict=True):
        assert np.array_equal(Image.open(mask), values[np.array(Image.open(indices))])
    for folder, expected in {"own": shown, "plain": map(str, range(count))}.items():
        rows = csv.DictReader((tmp_path / folder / "legend.csv").read_text().splitlines())
        assert {r["class"]: r["value"] for r in rows} == dict(zip(CLASSES, expected, strict=True))
    with pytest.raises(InputError, match="does not record the values"):
        api.predict(source_run.path, raw, tmp_path / "own", values=scenes / "shards/unlabelled")


def test_reading_ahead_is_bounded():
    started = []
    for done in ahead(lambda item: item, (started.append(n) or n for n in range(50)), 3):
        assert len(started) <= done + 4
    assert done == 49


@pytest.mark.parametrize(
    ("server", "stem", "folders", "missing"),
    [
        ("cityscapes", "berlin_000000_000019_leftImg8bit", [""], "1,524"),
        ("acdc", "GP010476_frame_000247_rgb_anon", ["labelTrainIds/"], "1,999"),
        (
            "darkzurich",
            "GOPR0364_frame_000021_rgb_anon",
            ["labelTrainIds/", "labelTrainIds_invalid/", "confidence/"],
            "150",
        ),
    ],
)
def test_submission(server, stem, folders, missing, street_model, tmp_path):
    size = (2048, 1024) if server == "cityscapes" else (1920, 1080)
    cells = np.random.default_rng(0).integers(256, size=(4, 8, 3), dtype=np.uint8)
    save(tmp_path / f"in/{stem}.png", Image.fromarray(cells).resize(size, 0), compress_level=1)
    done = api.predict(street_model, tmp_path / "in", tmp_path / "out", submission=server)
    assert [f"so {missing} are missing" in text for text in done.submission.obstacles] == [True]
    with zipfile.ZipFile(done.submission.path, "a") as archive:
        assert archive.namelist() == [f"{folder}{stem}.png" for folder in folders]
        first, *rest = (
            np.array(Image.open(io.BytesIO(archive.read(n)))) for n in archive.namelist()
        )
        archive.write(done.masks[0], "stray.png")
    mask = np.asarray(Image.open(done.masks[0]))
    assert np.array_equal(official_train_ids(first) if server == "cityscapes" else first, mask)
    assert not rest or (np.array_equal(rest[0], mask) and (rest[1] == 65535).all())
    pictures = find_pictures([str(tmp_path / "in")], tmp_path / "out")
    problems = submission.zip_problems(done.submission.path, submission.SERVERS[server], pictures)
    assert list(problems) == ["stray.png belongs to no image"]
    with pytest.raises(InputError, match=r"_submission\.zip has changed since"):
        api.predict(street_model, tmp_path / "in", tmp_path / "out", submission=server)


def test_unfit_submission_is_refused_before_any_mask(source_run, tmp_path):
    save(tmp_path / "in/GOPR0364_frame_000021_rgb_anon.png", np.zeros((1080, 1920), np.uint8))
    with pytest.raises(InputError, match="needs the 19 Cityscapes classes"):
        api.predict(source_run.path, tmp_path / "in", tmp_path / "out", submission="acdc")
    for stem in ("GOPR0364_frame_000021_ref_rgb_anon", "GOPR0364_frame_000022_rgb_anon"):
        save(tmp_path / f"in/{stem}.png", np.zeros((9, 16), np.uint8))
    with pytest.raises(InputError, match=r"(?s)_ref_rgb_anon\.png is not named like.*is 16×9"):
        api.predict(source_run.path, tmp_path / "in", tmp_path / "out", submission="darkzurich")
    assert not (tmp_path / "out").exists()
