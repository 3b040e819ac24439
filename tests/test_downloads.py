"""`prepare` on the benchmarks' layouts, and the benchmark presets on the result."""

import shutil

import cv2
import numpy as np
import pytest
from downloads import Download, official_train_ids, save, zip_up
from helpers import FORMATS, experiment, needs_genuine_files, train_here
from PIL import Image

from raysegda import api
from raysegda.config.benchmarks import BENCHMARKS, CITYSCAPES_CLASSES
from raysegda.data import rows, samples
from raysegda.data.dataset import Dataset
from raysegda.data.layouts import LAYOUTS
from raysegda.data.metrics import scores_from
from raysegda.data.overview import overview
from raysegda.errors import InputError


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_holds(datasets, expected):
    assert datasets.keys() == expected.keys()
    for split, dataset in datasets.items():
        assert dataset.manifest.classes == CITYSCAPES_CLASSES
        assert dataset.index["name"].to_pylist() == list(expected[split])
        dataset.verify()
        for row, mask in enumerate(expected[split].values()):
            assert dataset.labelled == (mask is not None)
            assert mask is None or np.array_equal(dataset.label(row), mask)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_unpacked_zipped_and_both_give_the_same_datasets(kind, tmp_path):
    download = Download(tmp_path / "src", kind)
    before = contents(download.root)
    unpacked = api.prepare(kind, download.root, tmp_path / "a")
    assert_holds(unpacked, download.expected)
    assert contents(download.root) == before

    zip_up(download.root, tmp_path / "zips/all.zip")
    shutil.copy(tmp_path / "zips/all.zip", download.root)
    for number, src in enumerate(["zips", "zips/all.zip", "src"]):
        for split, dataset in api.prepare(kind, tmp_path / src, tmp_path / str(number)).items():
            assert dataset.manifest.fingerprint == unpacked[split].manifest.fingerprint


def test_images_and_labels_pair_up_across_archives(tmp_path):
    download = Download(tmp_path / "src", "gta")
    for part, start in {"01": "00", "09": "20"}.items():
        for folder in ("images", "labels"):
            zip_up(download.root, tmp_path / f"zips/{part}_{folder}.zip", f"{folder}/{start}*")
    datasets = api.prepare("gta", tmp_path / "zips", tmp_path / "zips/shards")
    assert_holds(datasets, download.expected)
    assert datasets[""].manifest.remarks == {rows.BLANK: ["00002"], samples.RESIZED: ["20801"]}
    assert "The whole of gta has 24,966 images." in overview(datasets[""]).lines

    (tmp_path / "zips/09_labels.zip").write_bytes(b"PK\3\4 broken off")
    with pytest.raises(InputError, match=r"09_labels\.zip is not a whole zip"):
        api.prepare("gta", tmp_path / "zips", tmp_path / "other")
    (tmp_path / "zips/09_labels.zip").unlink()
    with pytest.raises(InputError, match=r"images/20801\.png has no label"):
        api.prepare("gta", tmp_path / "zips", tmp_path / "other")


def test_some_splits_now_and_the_others_later(tmp_path):
    download = Download(tmp_path / "src", "cityscapes")
    shutil.move(download.root / "leftImg8bit/train", tmp_path / "later")
    some = api.prepare("cityscapes", download.root, tmp_path / "out")
    assert list(some) == ["test", "val"]
    assert "Skipped the split train, which has labels but no images" in overview(some["test"]).lines
    shutil.move(tmp_path / "later", download.root / "leftImg8bit/train")
    assert_holds(api.prepare("cityscapes", download.root, tmp_path / "out"), download.expected)


def test_converted_labels_serve_only_under_their_own_name(tmp_path):
    download = Download(tmp_path / "src", "cityscapes")
    for path in download.root.rglob("*_labelIds.png"):
        path.unlink()
    assert_holds(api.prepare("cityscapes", download.root, tmp_path / "a"), download.expected)
    for path in download.root.rglob("*_labelTrainIds.png"):
        path.rename(str(path).replace("labelTrainIds", "labelIds"))
    with pytest.raises(InputError, match=r"holds the value 255.*_labelTrainIds\.png"):
        api.prepare("cityscapes", download.root, tmp_path / "b")


def test_synthia_labels_in_8_bits_and_damaged_ones(tmp_path):
    download = Download(tmp_path / "src", "synthia")
    label = download.root / "RAND_CITYSCAPES/GT/LABELS/0000000.png"
    original, as_pillow_reads_it = label.read_bytes(), np.asarray(Image.open(label))
    save(label, cv2.imread(str(label), cv2.IMREAD_UNCHANGED)[..., 2].astype(np.uint8))
    assert_holds(api.prepare("synthia", download.root, tmp_path / "a"), download.expected)
    save(label, as_pillow_reads_it)
    with pytest.raises(InputError, match="is all zeros"):
        api.prepare("synthia", download.root, tmp_path / "b")
    label.write_bytes(original[: len(original) // 2])
    with pytest.raises(InputError, match=r"0000000\.png is damaged"):
        api.prepare("synthia", download.root, tmp_path / "b")


def test_bdd_names_what_it_leaves_out_and_reads_the_older_release(tmp_path):
    download = Download(tmp_path / "src", "bdd")
    datasets = api.prepare("bdd", download.root, tmp_path / "a")
    assert datasets["train"].manifest.remarks == {samples.TURNED: ["3d581db5-2564fb7e"]}
    left_out = list(datasets["val"].manifest.remarks.values())
    assert left_out == [["80a9e37d-e4548ac1"], ["ff55861e-a06b953c"]]

    older = tmp_path / "older/bdd100k/seg"
    shutil.copytree(download.root / "bdd100k/images/10k", older / "images")
    shutil.copytree(download.root / "bdd100k/labels/sem_seg/masks", older / "labels")
    for path in list(older.rglob("*.png")):
        path.rename(path.with_stem(f"{path.stem}_train_id"))
    assert_holds(api.prepare("bdd", tmp_path / "older", tmp_path / "b"), download.expected)


def test_each_condition_is_a_dataset_and_is_stored_once(tmp_path):
    download = Download(tmp_path / "src", "cdriving")
    shutil.move(
        download.root / "C-Driving/val/open/overcast", download.root / "C-Driving/val/compound"
    )
    datasets = api.prepare("cdriving", download.root, tmp_path / "out")
    assert datasets["train"].manifest.conditions == {"cloudy": 1, "rainy": 1, "snowy": 1}
    overcast = Dataset(tmp_path / "out/val/overcast")
    assert np.array_equal(overcast.label(0), download.expected["val"]["overcast-v"])
    assert len(list((tmp_path / "out/val").rglob("*.parquet"))) == 4


def test_wrong_folder_kind_and_output_are_refused(tmp_path):
    root = Download(tmp_path / "src", "cdriving").root / "C-Driving"
    with pytest.raises(InputError, match=r"no images of gta.*images/00001\.png"):
        api.prepare("gta", root, tmp_path / "out")
    with pytest.raises(InputError, match="Did you mean cdriving"):
        api.prepare("c-driving", root, tmp_path / "out")
    with pytest.raises(InputError, match="among the source files"):
        api.prepare("cdriving", root, root)
    save(root / "copy/train/compound/rainy/rainy-t.jpg", np.zeros((9, 9), np.uint8))
    with pytest.raises(InputError, match="are the same frame, but differ"):
        api.prepare("cdriving", root, tmp_path / "out")


@needs_genuine_files
@pytest.mark.parametrize(
    ("kind", "folder", "pattern"),
    [("gta", "gta5", "labels/*.png"), ("cityscapes", "cityscapes", "*_labelIds.png")],
)
def test_genuine_class_counts_equal_an_independent_decoding(kind, folder, pattern, tmp_path):
    (dataset,) = api.prepare(kind, FORMATS / folder, tmp_path).values()
    masks = [
        official_train_ids(np.asarray(Image.open(p))) for p in (FORMATS / folder).rglob(pattern)
    ]
    assert len(masks) == len(dataset) == 2
    assert dataset.manifest.class_pixels == [sum((m == k).sum() for m in masks) for k in range(19)]


@needs_genuine_files
def test_genuine_synthia_encoding(tmp_path):
    dataset = api.prepare("synthia", FORMATS / "synthia", tmp_path)[""]
    assert set(overview(dataset).shares) == {"sky", "building", "road", "traffic light"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    for kind in LAYOUTS:
        api.prepare(kind, Download(folder / "raw" / kind, kind).root, folder / kind)
    return folder


def test_benchmark_without_its_validation_split_still_resolves(root, tmp_path):
    for name in ("gta", "cityscapes/train"):
        shutil.copytree(root / name, tmp_path / name)
    settings = {"data.root": tmp_path, "rare_class.min_pixels": 10}
    assert experiment("prn gta-cityscapes", settings).config.data.val is None


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_benchmark_preset_trains_and_evaluates_under_one_root(benchmark, root, tiny, tmp_path):
    settings = {key: value for key, value in tiny.items() if not key.startswith("data.")}
    settings |= {"data.root": root, "data.crop": 64, "rare_class.min_pixels": 10, "train.steps": 2}
    run = train_here(tmp_path, f"prn {benchmark}", settings)
    scores = api.evaluate(run.path, root / BENCHMARKS[benchmark].val)
    assert scores.miou == run.result().miou
    assert scores.split == BENCHMARKS[benchmark].val.replace("/", " ")
    synthia = benchmark.startswith("synthia")
    assert scores.left_out == (["terrain", "truck", "train"] if synthia else [])
    assert not synthia or scores.miou == scores.subsets["synthia16"]
    assert len(scores.conditions) == (4 if benchmark.endswith(("acdc", "cdriving")) else 0)
    if benchmark.endswith("cdriving"):
        pooled = sum(np.array(scores.conditions[c].confusion) for c in ("rainy", "snowy", "cloudy"))
        assert scores.subsets["compound"] == scores_from(pooled, CITYSCAPES_CLASSES, 3).miou
    for name, part in scores.conditions.items():
        assert part.iou == api.evaluate(run.path, root / BENCHMARKS[benchmark].val / name).iou
        assert run.records()[-1].metrics[f"val/miou_{name}"] == part.miou
