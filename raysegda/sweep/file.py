"""The sweep file, with what the command line changes in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from raysegda.config.criteria import Criterion
from raysegda.config.experiment import OPERATIONAL_KEYS
from raysegda.config.loading import (
    Settings,
    build,
    flatten,
    merge,
    read_yaml,
    unknown_keys,
    validate,
)
from raysegda.config.schema import Config
from raysegda.config.types import AUTO, Auto, Section
from raysegda.errors import InputError, refuse, suggestion
from raysegda.sweep.space import Axis, Space, plain, read_axis

PACKAGED = Path(__file__).parent / "presets"
MAX_TRIALS = 10_000
VARIANT = "variant"
SOURCE = "source:"  # model.init names one of the file's `sources` this way
SHARED_WITH_SOURCES = ("data.", "model.", "plan.", "train.")
# These count steps of the whole run, so they shrink with it.
SCALED_KEYS = ("tcr.interval",)
# With only these on the command line, a trial still has the paper's setting.
HARMLESS_KEYS = (*OPERATIONAL_KEYS, "seed", "train.precision")


class Asha(Section):
    """Each rung keeps the best 1/reduction. The last is at 1/reduction of the steps."""

    reduction: Annotated[int, Field(ge=2, le=16)] = 2
    rungs: Annotated[int, Field(ge=0, le=8)] = 0


class Options(Section):
    """On the command line these keys begin with `sweep.`."""

    samples: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    search: Literal["random", "optuna"] = "random"
    search_seed: Annotated[int, Field(ge=0)] = 0
    seeds: Annotated[list[int], Field(min_length=1)] | None = None
    baseline: str | None = None
    asha: Asha = Asha()
    select: Auto[Criterion] = AUTO
    concurrent: Annotated[int, Field(ge=1)] | None = None
    keep_models: Annotated[int, Field(ge=1)] | None = None
    reuse: bool = True


class Recipe(Section):
    base: list[str] | str = []  # noqa: RUF012
    settings: dict[str, Any] | None = None

    def presets(self, folder: Path) -> Settings:
        return merge([self.base] if isinstance(self.base, str) else self.base, folder)

    def own(self, origin: object) -> Settings:
        settings = flatten(self.settings or {})
        refuse(f"{origin} has unknown keys:", unknown_keys(Config, settings))
        return settings


class Figure(Section):
    """A published score. Its other keys are the swept values that it belongs to."""

    model_config = ConfigDict(extra="allow")
    miou: float
    iou: list[float] | None = None


class Published(Section):
    source: str
    figures: list[Figure]


class Layout(Recipe):
    space: dict[str, Any] | None = None
    variants: dict[str, Recipe] = {}  # noqa: RUF012
    sources: dict[Annotated[str, Field(pattern=r"^[\w-]{1,40}$")], Recipe] = {}  # noqa: RUF012
    published: Published | None = None


@dataclass(frozen=True)
class SweepFile:
    path: Path
    layout: Layout
    options: Options
    space: Space
    given: Settings  # the command line's presets and settings
    given_to_sources: Settings
    scale: float  # the steps asked for, over the file's own
    as_published: bool
    notes: list[str]

    def settings(self, values: Settings) -> Settings:
        """What tells the rows apart comes last, so that no override can blur it."""
        swept = {key: value for key, value in values.items() if key != VARIANT}
        return self._variants[values.get(VARIANT)] | swept

    @cached_property
    def _variants(self) -> dict[str | None, Settings]:
        """Read once, so that a file that is edited meanwhile changes no later proposal."""
        layout, folder, found = self.layout, self.path.parent, {}
        shared = layout.presets(folder) | layout.own(self.path)
        for name in [None, *self.space.axes.get(VARIANT, [])]:
            variant = Recipe() if name is None else layout.variants[name]
            below, own = shared | variant.presets(folder), variant.own(self.path)
            found[name] = _scaled(below, self.scale) | self.given | _scaled(own, self.scale)
        return found

    def source_settings(self, name: str, benchmark: str | None) -> Settings:
        sources = self.layout.sources
        if name not in sources:
            raise InputError(f"{self.path} has no source {name}.{suggestion(name, sources)}")
        recipe = sources[name].presets(self.path.parent) | sources[name].own(self.path)
        shared = {k: v for k, v in self.given.items() if k.startswith(SHARED_WITH_SOURCES)}
        return recipe | shared | {"data.benchmark": benchmark} | self.given_to_sources


def packaged(name: str) -> Path | None:
    """The packaged sweep that `NAME` or `sweeps/NAME.yaml` stands for, unless that is a file."""
    stem = name.removeprefix("sweeps/").removesuffix(".yaml") if "/" in name else name
    known = {path.stem: path for path in PACKAGED.glob("*.yaml")}
    return None if Path(name).is_file() else known.get(stem)


def bases_of_rows(content: Settings) -> list[str]:
    """The presets and files that a sweep's variants, sources and baseline name."""
    recipes = [r or {} for key in ("variants", "sources") for r in content.get(key, {}).values()]
    bases = [content.get("baseline") or [], *(recipe.get("base", []) for recipe in recipes)]
    return [name for base in bases for name in ([base] if isinstance(base, str) else base)]


def _content(source: Path | Mapping[str, Any]) -> tuple[Path, Settings]:
    if isinstance(source, Mapping):
        # Only `space` may hold Tune's objects. Bases are found from the working directory.
        return Path("sweep"), {k: v if k == "space" else plain(v) for k, v in source.items()}
    path = packaged(str(source)) or source
    if not path.exists():
        names = sorted(file.stem for file in PACKAGED.glob("*.yaml"))
        raise InputError(
            f"{path} is neither a file nor a packaged sweep.{suggestion(path.stem, names)} "
            f"The packaged sweeps are {', '.join(names)}."
        )
    return path, read_yaml(path)


def read_sweep(
    source: Path | Mapping[str, Any], overrides: Mapping[str, Any], presets: Sequence[str]
) -> SweepFile:
    path, content = _content(source)
    if "base" not in content:
        raise InputError(f"{path} is not a sweep file. It needs `base`, a list of presets.")
    described = {key: content.pop(key) for key in Layout.model_fields if key in content}
    if isinstance(variants := described.get("variants"), dict):
        described["variants"] = {name: recipe or {} for name, recipe in variants.items()}
    layout = validate(Layout, described, str(path))

    axes = _taken(asked := dict(overrides), "space.")
    given = flatten(asked)
    own, for_sources = _taken(given, "sweep."), _taken(given, "sources.")
    if for_sources and not layout.sources:
        raise InputError(f"{path} has no `sources`. Leave out sources.{min(for_sources)}.")
    if "seed" in given:
        own["seeds"] = [given.pop("seed")]
    chosen = flatten(content) | own
    options = build(Options, ({"asha.rungs": 2} if "asha.reduction" in chosen else {}) | chosen)
    if layout.published and options.asha.rungs:
        raise InputError(f"{path} is a table, whose every cell is a finished run. Remove `asha`.")

    notes, listed = [], dict(layout.space or {})
    native = layout.presets(path.parent) | layout.own(path)
    on_benchmark = native.get("data.benchmark") or "data.benchmark" in listed
    own_data = {"data.source", "data.labelled", "data.target"} & given.keys()
    if on_benchmark and own_data and not {"data.root", "data.benchmark"} & given.keys():
        given["data.benchmark"] = None
        notes.append("On your own data, without the benchmark's sizes and class lists.")
    default_steps = Config().train.steps
    from_presets = merge(presets)
    steps = (native | from_presets | given).get("train.steps", default_steps)
    budgets = [
        build(Config, {"train.steps": s}).train.steps
        for s in (steps, native.get("train.steps", default_steps))
    ]
    scale = budgets[0] / budgets[1]

    space = {k: read_axis(path, k, v, partial(_scaled_value, k, scale)) for k, v in listed.items()}
    if layout.variants:
        space = {VARIANT: list(layout.variants)} | space
    # An override of a swept key pins it, and the tables keep its column.
    pinned = {key: [given.pop(key)] for key in list(given) if key in space}
    space |= {k: read_axis("The command line", k, v) for k, v in (pinned | axes).items()}
    _check_axes(path, space, layout)
    unchanged = all(key in HARMLESS_KEYS for key in given) and axes.keys() <= {VARIANT, *listed}
    as_published = unchanged and not presets and not for_sources
    given = from_presets | given
    return SweepFile(
        path, layout, options, Space(space), given, for_sources, scale, as_published, notes
    )


def _taken(settings: Settings, prefix: str) -> Settings:
    return {k.removeprefix(prefix): settings.pop(k) for k in list(settings) if k.startswith(prefix)}


def _check_axes(path: Path, space: dict[str, Axis], layout: Layout) -> None:
    problems = unknown_keys(Config, space.keys() - {VARIANT})
    problems += [f"{k} changes no result. Remove it." for k in space if k in OPERATIONAL_KEYS]
    if "seed" in space:
        problems.append("seed: list the seeds under `seeds`.")
    if VARIANT in space:
        axis = space[VARIANT]
        space[VARIANT] = names = [
            str(name) for name in (axis if isinstance(axis, list) else [axis])
        ]
        known = ", ".join(layout.variants) or "none"
        problems += [
            f"{n} is no variant. They are: {known}." for n in names if n not in layout.variants
        ]
    refuse(f"The space of {path} cannot be swept:", problems)


def _scaled(settings: Settings, scale: float) -> Settings:
    return {key: _scaled_value(key, scale, value) for key, value in settings.items()}


def _scaled_value(key: str, scale: float, value: Any) -> Any:
    counts_steps = key in SCALED_KEYS and isinstance(value, int | float) and value > 0
    return max(1, round(value * scale)) if counts_steps and scale != 1 else value
