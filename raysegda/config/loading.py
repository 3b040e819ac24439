"""Presets, YAML files and `key=value` overrides, merged into one checked `Config`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError

from raysegda.config.schema import Config
from raysegda.errors import InputError, refuse, suggestion

PRESETS = Path(__file__).parent / "presets"
MAX_YAML_BYTES = 1_000_000
MAX_YAML_VALUES = 100_000

Model = TypeVar("Model", bound=BaseModel)
Settings = dict[str, Any]  # dotted key -> value


def load_config(
    sources: Iterable[str | Path], overrides: Mapping[str, Any] | None = None
) -> Config:
    """Merge presets and YAML files in order, then the overrides, and check the result."""
    return build(Config, merge(sources) | flatten(overrides or {}))


def merge(sources: Iterable[str | Path], folder: Path = Path()) -> Settings:
    """Later sources override earlier ones. A file's `base` lists what it builds on."""
    return _merge(sources, folder, ())


def _merge(sources: Iterable[str | Path], folder: Path, chain: tuple[Path, ...]) -> Settings:
    merged: Settings = {}
    for source in sources:
        path = _locate(str(source), folder)
        if path.resolve() in chain:
            raise InputError(f"{path} is its own base. Remove it from `base`.")
        content = read_yaml(path)
        base = content.pop("base", [])
        bases = base if isinstance(base, list) else [base]
        merged |= _merge(bases, path.parent, (*chain, path.resolve()))
        own = flatten(content)
        refuse(f"{path} has unknown keys:", unknown_keys(Config, own))
        merged |= own
    return merged


def _locate(source: str, folder: Path) -> Path:
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    path = presets.get(source, folder / Path(source).expanduser())
    if not path.is_file():
        raise InputError(
            f"{source} is neither a preset nor a file.{suggestion(source, presets)} "
            f"The presets are {', '.join(presets)}."
        )
    return path


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_YAML_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_YAML_BYTES:,} bytes for settings.")
        content = _parse(path, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return content or {}


def _parse(document: Path | str, origin: str) -> Any:
    try:
        # YAML 1.2, in which 6e-5 is a number and a repeated key is an error.
        content = YAML(typ="safe", pure=True).load(document)
    except (YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML in UTF-8: {error}") from error
    # Aliases let a small file stand for an enormous or endless value.
    values = [content]
    for value in values:
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > MAX_YAML_VALUES:
            raise InputError(f"{origin} expands past the limit of {MAX_YAML_VALUES:,} values.")
    return content


def parse_overrides(arguments: Iterable[str]) -> Settings:
    """Read `key=value` arguments. Values are YAML, except that paths and names stay text."""
    text_keys = {key for key, kind in field_types(Config).items() if kind in (str, str | None)}
    overrides: Settings = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise InputError(f"{argument} is not an override. Write key=value.")
        verbatim = key in text_keys and text not in ("", "null")
        overrides[key] = text if verbatim else _parse(text, argument)
    return overrides


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        value = str(value) if isinstance(value, Path) else value
        entries = flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        if repeated := entries.keys() & flat.keys():
            raise InputError(f"{min(repeated)} is set twice. Keep one.")
        flat |= entries
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = nested
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return nested


def as_settings(config: BaseModel) -> Settings:
    return flatten(config.model_dump(mode="json"))


def field_types(model: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    types: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            types |= field_types(kind, f"{prefix}{name}.")
        else:
            types[prefix + name] = kind
    return types


def unknown_keys(model: type[BaseModel], keys: Iterable[str]) -> list[str]:
    known = field_types(model)
    problems = []
    for key in keys:
        if key in known:
            continue
        name = key.rpartition(".")[2]
        if inside := [other for other in known if other.startswith(f"{key}.")]:
            problems.append(f"{key} is a section. Set one of {', '.join(inside)}.")
        else:
            namesakes = [other for other in known if other.endswith(f".{name}")]
            only = f" Did you mean {namesakes[0]}?" if len(namesakes) == 1 else ""
            problems.append(f"{key} is not a setting.{only or suggestion(key, known)}")
    return problems


def build(model: type[Model], settings: Mapping[str, Any]) -> Model:
    refuse("Unknown keys:", unknown_keys(model, settings))
    return validate(model, nest(settings))


def validate(model: type[Model], content: Mapping[str, Any], origin: str = "") -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problems = [
            f"{'.'.join(part for part in item['loc'] if isinstance(part, str))}: "
            f"{item['msg']}, but is {item['input']!r}."
            for item in error.errors()
        ]
    refuse(f"Invalid settings{origin and ' in '}{origin}:", list(dict.fromkeys(problems)))
    raise AssertionError("unreachable")
