"""Presets, YAML files and `key=value` overrides, merged into one checked `Config`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode, YAMLError

from raysegda.config.schema import Config
from raysegda.errors import InputError, refuse, suggestion

PRESETS = Path(__file__).parent / "presets"
MAX_YAML_BYTES = 1_000_000
MAX_YAML_VALUES = 100_000
MAX_BASE_DEPTH = 100
# These keys of a sweep hold names, which stay as typed: 1.10 is not 1.1.
NAMING_KEYS = ("variant", "space.variant")
TEXT_TAG, MERGE_TAG = "tag:yaml.org,2002:str", "tag:yaml.org,2002:merge"

Settings = dict[str, Any]  # dotted key -> value


def load_config(
    sources: Iterable[str | Path], overrides: Mapping[str, Any] | None = None
) -> Config:
    """Merge presets and YAML files in order, then the overrides, and check the result."""
    return build(Config, merge(sources) | flatten(overrides or {}))


def merge(sources: Iterable[str | Path], folder: Path = Path()) -> Settings:
    """Later sources override earlier ones."""
    merged: Settings = {}
    for path, content in with_bases(sources, folder).items():
        own = flatten(content)
        refuse(f"{path} has unknown keys:", unknown_keys(Config, own))
        merged |= own
    return merged


def with_bases(sources: Iterable[str | Path], folder: Path) -> dict[Path, dict[str, Any]]:
    """The content of each file, after that of the files which its `base` lists."""
    found: dict[Path, dict[str, Any]] = {}

    # Backwards, as only the last use of a file counts. Each is then read once.
    def visit(names: list[Any], beside: Path, chain: tuple[Path, ...]) -> None:
        for name in reversed(names):
            path = _locate(str(name), beside)
            file = path.resolve()
            if file in chain:
                raise InputError(f"{path} is its own base. Remove it from `base`.")
            if len(chain) > MAX_BASE_DEPTH:
                raise InputError(f"{path} is past the limit of {MAX_BASE_DEPTH} nested bases.")
            if file not in found:
                found[file] = read_yaml(path)
                base = found[file].pop("base", [])
                visit(base if isinstance(base, list) else [base], path.parent, (*chain, file))

    visit(list(sources), folder, ())
    return dict(reversed(found.items()))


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


def _parse(document: Path | str, origin: str, key: str = "") -> Any:
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2: 6e-5 is a number, a repeated key an error.
    try:
        root = yaml.compose(document)
        _prepare_nodes(root, origin, key)
        return root and yaml.constructor.construct_document(root)
    except (YAMLError, ValueError, LookupError, AssertionError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML in UTF-8: {error}") from error


def _prepare_nodes(root: Any, origin: str, root_key: str) -> None:
    """Keep keys and names text. Refuse aliases that stand for an enormous or endless value."""
    nodes = [(root_key, root)]
    for key, node in nodes:
        if isinstance(node, SequenceNode):
            nodes += [(key, item) for item in node.value]
        elif isinstance(node, MappingNode):
            for name, value in node.value:
                if not isinstance(name, ScalarNode):
                    line = name.start_mark.line + 1
                    raise InputError(f"{origin}, line {line}: a key must be a name. Correct it.")
                if name.tag != MERGE_TAG:
                    name.tag = TEXT_TAG
                nodes.append((name.value, value))
        elif node and key in NAMING_KEYS:
            node.tag = TEXT_TAG
        if len(nodes) > MAX_YAML_VALUES:
            raise InputError(f"{origin} expands past the limit of {MAX_YAML_VALUES:,} values.")


def parse_overrides(arguments: Iterable[str]) -> Settings:
    """Read `key=value` arguments. Values are YAML, except that paths and names stay text."""
    text_keys = {key for key, kind in field_types(Config).items() if kind in (str, str | None)}
    overrides: Settings = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise InputError(f"{argument} is not an override. Write key=value.")
        one_source = key == "data.source" and not text.startswith("[")
        verbatim = (key in text_keys or one_source) and text not in ("", "null")
        overrides[key] = text if verbatim else _parse(text, argument, key)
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


def build[Model: BaseModel](model: type[Model], settings: Mapping[str, Any]) -> Model:
    refuse("Unknown keys:", unknown_keys(model, settings))
    return validate(model, nest(settings))


def validate[Model: BaseModel](
    model: type[Model], content: Mapping[str, Any], origin: str = ""
) -> Model:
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
