import re
import subprocess
import sys

import pytest
from helpers import REPOSITORY, experiment

from raysegda import api
from raysegda.config.loading import PRESETS, field_types, load_config, parse_overrides
from raysegda.config.schema import Config
from raysegda.errors import InputError


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_preset_loads(preset):
    assert isinstance(load_config([preset]), Config)


def test_prn_has_the_papers_values():
    config = load_config(["prn"])
    assert (config.contrast.weight, config.prn.source_weight) == (0.1, 25)
    assert (config.prn.target_weight, config.prn.threshold) == (1, 0.968)
    assert (config.teacher.momentum, config.train.steps, config.warmup_steps) == (
        0.999,
        40000,
        1500,
    )
    assert load_config(["prn"], {"train.steps": 3}).warmup_steps == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_later_sources_win_and_6e_5_is_a_number(tmp_path, encoding, newline):
    file = tmp_path / "mine.yaml"
    file.write_text("# λ\noptim:\n  lr: 6e-5\ntrain.steps: 7\nseed: 2\n", encoding, newline=newline)
    config = load_config(["prn", "laptop", file], parse_overrides(["seed=3", "data.crop=[64,32]"]))
    assert (config.optim.lr, config.train.steps, config.seed) == (6e-5, 7, 3)
    assert (config.data.crop, config.plan.minutes, config.prn.enabled) == ((64, 32), 5, True)


def test_paths_on_the_command_line_stay_text():
    overrides = parse_overrides(["data.source=2024", "data.target=a: [b #c", "data.val=null"])
    assert list(overrides.values()) == ["2024", "a: [b #c", None]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("prn.treshold=0.5", "Did you mean prn.threshold?"),
        ("train.lr=1e-4", "Did you mean optim.lr?"),
        ("steps=5", "Did you mean train.steps?"),
        ("prn=true", "prn is a section"),
        ("prn.threshold=1.5", "prn.threshold: Input should be less than or equal to 1"),
        ("train.steps=0", "train.steps"),
        ("train.steps=2.5", "valid integer"),
        ("train.steps=true", "valid integer"),
        ("contrast.weight=.nan", "finite"),
        ("contrast.weight=0,1", "valid number"),
        ("prn.enabled=maybe", "valid boolean"),
        ("model.head=unet", "'mlp'"),
        ("data.crop=[64,64,64]", "data.crop"),
        ("optim.lr=-1", "greater than 0"),
        ("seed", "Write key=value"),
    ],
)
def test_bad_override_names_the_key(argument, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(["prn"], parse_overrides([argument]))


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "duplicate key"),
        ("train: {steps: 1}\ntrain.steps: 2", "train.steps is set twice"),
        ("seed:1", "space after each colon"),
        ("train:\n\tsteps: 1", "not valid YAML"),
        ("sead: 1", "mine.yaml has unknown keys"),
        ("base: mine.yaml", "its own base"),
        ("base: prnn", "Did you mean prn?"),
        ("seed: !!python/name:os.getcwd ''", "not valid YAML"),
        (BOMB, "expands past"),
        ("#" * 1_000_001, "over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_config([tmp_path / "mine.yaml"])


def test_typo_is_reported_without_loading_torch_ray_or_mlflow():
    arguments = ["-X", "importtime", "-m", "raysegda", "train", "prn", "sed=1", "--out", "x"]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "Did you mean seed?" in done.stderr
    assert not re.search(r"\| +(torch|ray|mlflow)$|Traceback", done.stderr, re.MULTILINE)


def test_no_auto_is_left_after_resolving(tiny):
    config = experiment("prn", tiny).config
    assert re.findall(r'"(\w+)":"auto"', config.model_dump_json()) == [
        "device"
    ]  # the cluster's to say
    assert config.feature_distance.classes == ["tree", "car", "person"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.source": None}, "data.source is not set"),
        ({"data.target": None}, "data.target is not set"),
        ({"data.val": "nowhere"}, "nowhere is not a whole prepared dataset"),
        ({"teacher.enabled": False}, "prn.enabled needs a teacher"),
        ({"feature_distance.classes": ["cars"]}, "Did you mean car?"),
        ({"rare_class.min_pixels": 10**6}, "rare_class.min_pixels"),
        ({"train.workers": 3, "train.groups": 2}, "only 2 groups"),
        ({"model.encoder": "resnet19"}, "timm has no model resnet19"),
        ({"model.encoder": "resnet18"}, "of 102 tensors matched"),
        ({"model.encoder": "resnet26", "model.pretrained": True}, "Cannot download"),
    ],
)
def test_run_that_cannot_work_stops_before_ray_starts(tiny, tmp_path, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        api.train(["prn", "laptop"], tiny | change, out=tmp_path / "run")
    assert not (tmp_path / "run/ray.log").exists()
    assert not (tmp_path / "run/run.json").exists()


def test_every_key_is_documented():
    text = (REPOSITORY / "docs/configuration.md").read_text()
    assert [key for key in field_types(Config) if f"`{key}`" not in text] == []
