"""Labelled target images, several sources, and choosing what to label."""

import csv
import itertools
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import claimed, experiment, failing_at, learner_and_plan, take_steps, train_here
from PIL import Image

from raysegda import api
from raysegda.config.loading import load_config, parse_overrides
from raysegda.data.images import VOID
from raysegda.data.plan import SamplePlan
from raysegda.data.scenes import write_scenes
from raysegda.errors import InputError
from raysegda.inference.selection import Survey, greedy_cover, most_useful
from raysegda.runs.preflight import check_inputs
from raysegda.train.loop import Loop


@pytest.fixture(scope="module")
def night(scenes):
    return str(scenes / "shards/night")


def rows_drawn(presets, settings, steps=100):
    resolved = experiment(presets, settings)
    plan = SamplePlan(resolved.config, resolved.fingerprints, resolved.classes)
    return np.array([plan.batch(step, [0])["source_pick"][:, 0] for step in range(steps)])


def test_every_group_has_each_set_near_its_share(tiny, night):
    rows = rows_drawn("source-only", tiny | {"data.labelled": night, "data.batch": 4})
    assert ((rows >= 12).sum(1) == 2).all() and set(rows.ravel()) == set(range(20))
    two = {"data.source": [tiny["data.source"], night], "data.source_weights": [1, 9]}
    assert (rows_drawn("source-only", tiny | two) >= 12).mean() == pytest.approx(0.9, abs=0.05)


def test_sources_are_one_path_or_a_list(tiny):
    assert parse_overrides(["data.source=010"]) == {"data.source": "010"}
    listed = load_config([], parse_overrides(["data.source=[a,s3://b/c]"])).data
    assert listed.sources == {"data.source": "a", "data.source.2": "s3://b/c"}
    assert load_config([], {"data.source": ["a"]}).data.source == "a"
    with pytest.raises(InputError, match="one weight for each"):
        experiment("source-only", tiny | {"data.source_weights": [1, 2]})
    with pytest.raises(InputError, match=r"data\.source\.2: .*nowhere"):
        experiment("source-only", tiny | {"data.source": [tiny["data.source"], "nowhere"]})


def test_validation_labels_are_kept_out(tiny):
    with pytest.raises(InputError, match=r"data\.val are also in data\.labelled"):
        experiment("prn", tiny | {"data.labelled": tiny["data.val"]})
    second = experiment("prn", tiny | {"data.source": [tiny["data.source"], tiny["data.val"]]})
    assert second.seen_val == 5


@pytest.mark.parametrize("presets", ["source-only", "prn mic", "dtst"])
def test_every_method_learns_from_the_labels(presets, tiny, from_source, night):
    settings = from_source if presets == "dtst" else tiny | {"data.source": None}
    learner, plan = learner_and_plan(presets, settings | {"data.labelled": night})
    assert take_steps(learner, plan, 2)[-1]["loss/source"] > 0
    assert list(learner.model().trained_on.values())[-1] == night


def test_labels_of_the_target_help_and_the_run_resumes_exactly(frozen, night, tmp_path):
    settings = frozen | {"train.steps": 40, "train.checkpoint_every": 10}
    without = train_here(tmp_path / "without", "source-only", settings)
    settings |= {"data.labelled": night}
    whole = train_here(tmp_path / "whole", "source-only", settings)
    assert whole.result().miou > without.result().miou + 3
    broken = claimed(tmp_path / "broken", "source-only", settings)
    with pytest.raises(KeyboardInterrupt):
        Loop(broken, torch.device("cpu"), failing_at(25)).train()
    assert train_here(broken.path, "source-only", settings).result() == whole.result()


def test_a_scribble_is_in_every_crop_and_weighs_more(scenes, tiny, tmp_path):
    write_scenes(tmp_path / "few", 2, night=True, labelled=True)
    for file in (tmp_path / "few/labels").iterdir():
        mask = np.array(Image.open(file))
        kept = np.full_like(mask, VOID)
        kept[:6, :6] = mask[:6, :6]
        Image.fromarray(kept).save(file)
    api.prepare("folder", tmp_path / "few", tmp_path / "shards", scenes / "classes.txt")
    settings = {"data.source": None, "data.labelled": str(tmp_path / "shards"), "data.crop": 32}
    plan = SamplePlan(experiment("source-only", tiny | settings).config)
    for step in range(20):
        batch = plan.batch(step, [0])
        assert (batch["source_label"] != VOID).any((1, 2)).all()
        assert (batch["source_weight"] == 8).all()


def test_adapts_baseline_has_no_labels_of_the_target(scenes, frozen, tmp_path):
    small = {key: frozen[key] for key in ("model.encoder", "model.pretrained", "model.tune")}
    folders = scenes / "day", scenes / "shards/unlabelled"
    plan = api.plan_adapt(*folders, small, out=tmp_path, labelled=scenes / "night")
    assert [bool(trial.config.data.labelled) for trial in plan.sweep.trials] == [False, True]


@pytest.mark.parametrize("seed", range(5))
def test_cover_is_greedy_and_near_the_best(seed):
    likeness = torch.rand(7, 30, generator=torch.Generator().manual_seed(seed))

    def coverage(rows):
        return float(likeness[list(rows)].amax(0).mean())

    rows, reached = zip(*greedy_cover(likeness, 3), strict=True)
    for n in range(3):
        assert reached[n] == pytest.approx(max(coverage([*rows[:n], row]) for row in range(7)))
    assert reached[-1] > 0.63 * max(map(coverage, itertools.combinations(range(7), 3)))


def test_copies_are_passed_over_and_doubt_comes_first():
    torch.manual_seed(0)
    sure, doubted = (torch.randn(1, 16) + 0.1 * torch.randn(50, 16) for _ in range(2))
    kinds = [(sure, 0.0)] * 3 + [(doubted, 0.5)] * 2
    surveys = [Survey(f, torch.zeros(50).long(), torch.full((50,), d)) for f, d in kinds]
    assert [index for index, _ in most_useful(surveys, 2)] == [3, 0]


def test_suggestions_come_back_through_prepare(scenes, tiny, source_run, tmp_path):
    images, out = shutil.copytree(scenes / "night/images", tmp_path / "in"), tmp_path / "out"
    with pytest.raises(InputError, match="from 1 to 8"):
        api.suggest(source_run.path, images, 9, out)
    more = api.suggest(source_run.path, scenes / "shards/unlabelled", 4, out)
    found = api.suggest(source_run.path, images, 3, out)
    assert found.names == more.names[:3]
    with (out / "suggestions.csv").open() as file:
        assert [row["name"] for row in csv.DictReader(file)] == found.names
    dataset = api.prepare("folder", out, tmp_path / "shards")[""].in_class_order(found.classes)
    assert (len(dataset), dataset.manifest.classes) == (3, found.classes)
    model = api.load_model(source_run.path)
    for row in range(3):
        assert np.array_equal(dataset.label(row), model.segment(dataset.image(row)))

    # As if one class's shapes were deleted in CVAT. The model has no background to take them.
    found.annotations.write_text(re.sub('<mask label="road".*', "", found.annotations.read_text()))
    partial = api.prepare("folder", out, tmp_path / "partial")[""].location
    plan = SamplePlan(
        experiment("self-training", tiny | {"data.labelled": partial}).config, classes=found.classes
    )
    expected = dataset.label(0)
    assert (road := expected == found.classes.index("road")).any()
    assert np.array_equal(plan.dataset("labelled").label(0), np.where(road, VOID, expected))


@pytest.mark.parametrize("key", ["data.source", "data.labelled"])
def test_every_labelled_dataset_is_verified_before_training(key, scenes, tiny, tmp_path):
    damaged = shutil.copytree(scenes / "shards/night", tmp_path / "night")
    settings = {key: [tiny[key], str(damaged)] if key == "data.source" else str(damaged)}
    resolved = experiment("self-training", tiny | settings)
    check_inputs([resolved])
    next(damaged.glob("shard-*")).write_bytes(b"cut short")
    with pytest.raises(InputError, match="night is not whole"):
        check_inputs([resolved])
