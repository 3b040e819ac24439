"""A search space: lists of values, and Tune's numeric domains."""

import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raysegda.config.loading import Settings, field_types, validate
from raysegda.config.schema import Config
from raysegda.config.types import Section
from raysegda.errors import InputError

Axis = Any  # a list, or a domain such as tune.uniform(0, 1)


class Range(Section):
    low: float
    high: float
    log: bool = False


def plain(value: Any) -> Any:
    """As sweep.json will have it: without tuples, paths or NumPy's numbers."""
    return json.loads(json.dumps(value, default=lambda v: getattr(v, "tolist", v.__str__)()))


def identity(value: Any) -> str:
    """Equal for equal values, such as 1 and 1.0."""
    return repr(json.loads(json.dumps(value, sort_keys=True), parse_int=float))


def read_axis(origin: object, key: str, given: Any, scaled: Callable = lambda value: value) -> Axis:
    given = getattr(given, "categories", given)  # of tune.choice
    given = given.get("grid_search", given) if isinstance(given, dict) else given
    if isinstance(given, list | tuple | range | np.ndarray) and len(given):
        return list({identity(v): v for v in map(scaled, plain(list(given)))}.values())
    # Imported late, so that a grid is planned without loading Ray.
    import raysegda.runtime  # noqa: F401, I001  # It sets variables that Ray reads on import.
    from ray.tune.search import sample

    if isinstance(given, sample.Float | sample.Integer):
        return given
    if isinstance(given, dict):
        ends = validate(Range, given, f"{key} of {origin}")
        if ends.low < ends.high and (ends.low > 0 or not ends.log):
            low, high = scaled(ends.low), scaled(ends.high)
            domain = sample.loguniform if ends.log else sample.uniform
            return domain(low, high) if low < high else [low]
    raise InputError(
        f"{origin}: {key} needs a list of values, or {{low: A, high: B}} with A < B. "
        "With `log: true`, A must be above 0."
    )


@dataclass(frozen=True)
class Space:
    axes: dict[str, Axis]

    @property
    def size(self) -> float:
        return math.prod(len(a) if isinstance(a, list) else math.inf for a in self.axes.values())

    def holds(self, point: Settings) -> bool:
        return all(
            point[key] in axis
            if isinstance(axis, list)
            else self._tidy(key, axis.lower) <= point[key] <= self._tidy(key, axis.upper)
            for key, axis in self.axes.items()
        )

    def grid(self) -> list[Settings]:
        points = itertools.product(*self.axes.values())
        return [dict(zip(self.axes, point, strict=True)) for point in points]

    def draws(self, count: int, seed: int) -> list[Settings]:
        """Distinct. Asking for more gives the same ones first."""
        rng, repeats = np.random.default_rng(seed), 0
        points: dict[str, Settings] = {}
        while len(points) < count:
            point = {key: _draw(axis, rng) for key, axis in self.axes.items()}
            name = repr(point := self.tidied(point))
            repeats = repeats + 1 if name in points else 0
            points[name] = point
            if repeats > 1000 + 10 * len(points):
                raise InputError(
                    f"`space` has fewer than {count:,} points that differ in their first four "
                    "digits. Lower `samples`, or widen a range."
                )
        return list(points.values())

    def tidied(self, point: Settings) -> Settings:
        return {key: self._tidy(key, value) for key, value in point.items()}

    def _tidy(self, key: str, value: Any) -> Any:
        """Counts are whole, and other drawn numbers have the four digits that a table can show."""
        if isinstance(axis := self.axes[key], list):
            return value
        if self._types[key] is int:
            return round(value)
        return min(max(float(f"{value:.4g}"), axis.lower), axis.upper)

    @cached_property
    def _types(self) -> Settings:
        return field_types(Config)


def _draw(axis: Axis, rng: np.random.Generator) -> Any:
    is_list = isinstance(axis, list)
    return axis[rng.integers(len(axis))] if is_list else axis.sample(random_state=rng)
