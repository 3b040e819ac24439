"""YAML that is small and means too much, and files that build on one another."""

import pytest

from raysegda.config import loading
from raysegda.config.loading import merge, read_yaml
from raysegda.errors import InputError

DOUBLING = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DOUBLING, "expands past the limit"),
        ("a: &a {<<: *a}", "expands past the limit"),
        ("seed: 1\nsettings: {? [a, {b: c}] : 1}", "line 2: a key must be a name"),
        ("{a: b}: 1", "line 1: a key must be a name"),
        ("a: !!bool maybe", "not valid YAML"),
        ("a: !!omap [b: 1, b: 2]", "not valid YAML"),
        ("1: a\n'1': b", "duplicate key"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_that_cannot_be_settings_is_refused(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"(?s)mine\.yaml.*{message}"):
        read_yaml(tmp_path / "mine.yaml")


def test_merge_keys_still_merge(tmp_path):
    (tmp_path / "mine.yaml").write_text("a: &a {x: 1, y: 6e-5}\nb: {<<: *a, x: 2}")
    assert read_yaml(tmp_path / "mine.yaml")["b"] == {"x": 2, "y": 6e-5}


def test_base_that_is_named_again_is_read_once_and_counts_where_it_is_last(tmp_path, monkeypatch):
    (tmp_path / "0.yaml").write_text("seed: 1\noptim.lr: 1")
    (tmp_path / "other.yaml").write_text("seed: 2\ntrain.steps: 2")
    for n in range(40):
        (tmp_path / f"{n + 1}.yaml").write_text(f"base: [{n}.yaml, other.yaml, {n}.yaml]")
    read = []
    monkeypatch.setattr(loading, "read_yaml", lambda path: read.append(path) or read_yaml(path))
    assert merge([tmp_path / "40.yaml"]) == {"seed": 1, "optim.lr": 1, "train.steps": 2}
    assert len(read) == 42
