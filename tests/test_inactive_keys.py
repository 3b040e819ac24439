"""Reuse passes over the keys that the parts declare inactive. Each is changed here, and run."""

import pytest
from helpers import CPU, claimed, train_here

from raysegda.config.loading import as_settings
from raysegda.config.parts import PARTS, idle_steps, why_unused
from raysegda.config.schema import Config
from raysegda.models.weights import read_tensors, weights_sha256
from raysegda.train.loop import Loop

# Two values for every key that a part declares, so that one differs from the run's.
OTHER = {
    "data.source_size": (70, 80), "data.source_images": (3, 4), "data.oversample": (0.3, 0.9),
    "data.max_class_share": (0.1, 0.2), "loss.balance": (0.5, 1), "model.dilations": ([3], [4]),
    "model.token_size": (8, 12), "model.detail_stride": (1, 2), "optim.layer_decay": (0.5, 0.6),
    "source.strong_colour": (True, False), "dsu.probability": (1, 0.9),
    "rare_class.temperature": (9, 8), "rare_class.uniform_share": (1, 0.9),
    "rare_class.min_pixels": (5, 6), "rare_class.min_crop_pixels": (900, 800),
    "fourier.enabled": (True, False), "fourier.band": (0.3, 0.2),
    "teacher.update": ("ema", "ema"), "teacher.momentum": (0.1, 0.2), "teacher.gamma": (0.1, 0.2),
    "teacher.interval": (1, 2), "teacher.max_interval": (1, 2), "teacher.start": (0.3, 0.6),
    "teacher.score": ("entropy", "snd"), "teacher.is_result": (False, False),
    "teacher.flip": (True, False), "pseudo.rule": ("adaptive", "confidence"),
    "pseudo.threshold": (0.1, 0.2), "pseudo.floor": (1, 0.9), "pseudo.score_momentum": (0.1, 0.2),
    "pseudo.ignore_margins": (True, False), "pseudo.margins": ([0.3] * 4, [0.2] * 4),
    "pseudo.margins_of": ("crop", "frame"), "mix.classmix": (False, True), "mix.jitter": (1, 0),
    "mix.blur": (1, 0),
    "mix.token_dropout": (0.1, 0.2), "strong_view.scale": (0.5, 2), "strong_view.cutout": (1, 0),
    "prn.source_weight": (2, 3), "prn.target_weight": (2, 3), "prn.threshold": (0, 0.1),
    "prn.band": (0.4, 0.3), "prn.noise_mask": (False, True), "prn.replace_noisy": (False, True),
    "contrast.refined": (False, True), "contrast.temperature": (1, 2), "contrast.samples": (9, 8),
    "feature_distance.weight": (1, 2), "feature_distance.classes": (["sky"], ["road"]),
    "feature_loss.weight": (0, 0), "feature_loss.encoder": ("dinov2_base", "dinov2_small"),
    "mic.ratio": (0.1, 0.2), "mic.patch": (3, 5), "mic.images": ("both", "target"),
    "tcr.interval": (3, 2), "tcr.rank": ("entropy", "consistency"),
    "tcr.classes": (["sky"], ["road"]), "tcr.companions": ([["car", "road"]], []),
    "tcr.balance_images": (False, True), "prn.revision": (1, 2), "source.greyscale": (1, 0.9),
    "source.scale": (0.5, 2), "data.labelled_share": (0.1, 0.9), "data.source_weights": ([2], [3]),
    "pseudo.negative_threshold": (0.9, 0.8), "loss.dice": (1, 2), "prn.plus": (True, False),
}  # fmt: skip
# Each turns on a part by itself, and so always acts or is refused.
SWITCHES = {
    *("source.enabled", "teacher.enabled", "prn.enabled", "rare_class.enabled", "model.head"),
    *("model.tune", "data.labelled"),
    *("strong_view.enabled", "tcr.keep", "pseudo.negative_weight", "contrast.weight", "mic.weight"),
}
CASES = [
    ("source-only", {}),
    ("source-only", {"contrast.weight": 0.1}),
    ("dacs", {"pseudo.threshold": 0.1}),
    ("dacs", {"teacher.update": "interval", "teacher.interval": 2, "contrast.weight": 0.1}),
    ("dacs", {"pseudo.rule": "adaptive", "contrast.weight": 0.1, "tcr.keep": 0.5}),
    ("prn", {"prn.noise_mask": False}),
    ("prn mic", {}),
    ("prn-plus", "frozen"),
    ("prn mic", "frozen"),
    ("dtst", {"contrast.weight": 0.1, "teacher.is_result": False}),
    ("dtst", {"mic.weight": 1, "tcr.keep": 0, "teacher.is_result": False}),
]


def test_every_declared_key_has_another_value_here():
    declared = {k for k in as_settings(Config()) if any(part.mentions(k) for part in PARTS)}
    assert declared == OTHER.keys() | SWITCHES


@pytest.mark.parametrize(("presets", "own"), CASES, ids=str)
def test_inactive_keys_change_no_weight(presets, own, tiny, frozen, from_source, tmp_path):
    settings = frozen if own == "frozen" else (from_source if presets == "dtst" else tiny) | own
    first = train_here(tmp_path / "first", presets, settings)
    config = first.experiment().config
    now = as_settings(config)
    inactive = [key for key in now if why_unused(config, key)]
    assert inactive and not SWITCHES & set(inactive)
    changed = {key: OTHER[key][now[key] == OTHER[key][0]] for key in inactive}
    if not config.source.enabled:
        changed.pop("mic.images", None)  # `both` is refused
    second = train_here(tmp_path / "second", presets, settings | changed)
    assert second.result() == first.result()


def test_contrast_reads_refined_under_dtst(from_source, tmp_path):
    settings = from_source | {"contrast.weight": 0.1, "teacher.is_result": False}
    runs = [
        train_here(tmp_path / str(refined), "dtst", settings | {"contrast.refined": refined})
        for refined in (True, False)
    ]
    assert runs[0].result() != runs[1].result()
    config = runs[0].experiment().config
    assert (why_unused(config, "contrast.refined"), idle_steps(config, "contrast.refined")) == (
        None,
        0,
    )


@pytest.mark.parametrize("key", [key for part in PARTS for key in part.idle])
def test_a_key_changes_nothing_before_its_first_effective_step(key, tiny, tmp_path):
    values = {"teacher.momentum": (0.8, 0.9), "prn.replace_noisy": (True, False)}
    values |= {"prn.threshold": (0, 1)}
    update = {"teacher.interval": "interval", "teacher.max_interval": "dtu"}.get(key, "ema")
    settings = tiny | {"teacher.update": update, "tcr.keep": 0.5, "teacher.start": 0.2}
    settings |= {"train.steps": 10, "optim.warmup": 0.2}
    runs = [claimed(tmp_path / str(v), "prn", settings | {key: v}) for v in values.get(key, (3, 5))]
    step = min(idle_steps(run.experiment().config, key) for run in runs)
    assert step >= 2
    for run in runs:
        Loop(run, CPU).train(step)
    assert len({weights_sha256(read_tensors(run.checkpoint_at(step))) for run in runs}) == 1
