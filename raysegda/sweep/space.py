"""A search space, and the points that a grid, random draws or Optuna pick from it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raysegda.config.loading import Settings, field_types, validate
from raysegda.config.schema import Config
from raysegda.config.types import Section
from raysegda.errors import InputError

RANDOM_BEFORE_OPTUNA = 6


class Range(Section):
    low: float
    high: float
    log: bool = False


Axis = list[Any] | Range


def read_axis(origin: str, key: str, values: Any) -> Axis:
    if isinstance(values, list) and values:
        return [value for index, value in enumerate(values) if value not in values[:index]]
    if isinstance(values, dict):
        axis = validate(Range, values, f"{key} of {origin}")
        if axis.low < axis.high and (axis.low > 0 or not axis.log):
            return axis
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
            else axis.low - 1 < point[key] < axis.high + 1
            for key, axis in self.axes.items()
        )

    def grid(self) -> list[Settings]:
        lists = (axis for axis in self.axes.values() if isinstance(axis, list))
        return [dict(zip(self.axes, point, strict=True)) for point in itertools.product(*lists)]

    def draws(self, count: int, seed: int) -> list[Settings]:
        """Distinct. Asking for more gives the same ones first."""
        rng = np.random.default_rng(seed)
        points: dict[str, Settings] = {}
        for _ in range(100 * count):
            point = {key: self._draw(key, rng) for key in self.axes}
            points[repr(point)] = point
            if len(points) == count:
                return list(points.values())
        raise InputError(f"`space` has fewer than {count} distinct points. Lower `samples`.")

    def _draw(self, key: str, rng: np.random.Generator) -> Any:
        axis = self.axes[key]
        if isinstance(axis, list):
            return axis[rng.integers(len(axis))]
        share = rng.random()
        linear = axis.low + share * (axis.high - axis.low)
        return _tidy(key, axis, axis.low * (axis.high / axis.low) ** share if axis.log else linear)

    def proposal(self, tried: Sequence[tuple[Settings, float | None]], seed: int) -> Settings:
        """Optuna's next point, from those tried and their scores alone, so there is no state."""
        import optuna
        from optuna.distributions import (
            BaseDistribution,
            CategoricalDistribution,
            FloatDistribution,
        )

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        kinds: dict[str, BaseDistribution] = {
            key: CategoricalDistribution(range(len(axis)))
            if isinstance(axis, list)
            else FloatDistribution(axis.low, axis.high, axis.log)
            for key, axis in self.axes.items()
        }
        mixed = int(np.random.default_rng([seed, len(tried)]).integers(2**32))
        sampler = optuna.samplers.TPESampler(seed=mixed, n_startup_trials=2)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for point, score in tried:
            if score is not None:
                params = {
                    key: a.index(point[key])
                    if isinstance(a, list)
                    else min(max(point[key], a.low), a.high)
                    for key, a in self.axes.items()
                }
                study.add_trial(
                    optuna.create_trial(params=params, distributions=kinds, value=score)
                )
        known = [point for point, _ in tried]
        for _ in range(20):
            asked = study.ask(kinds).params
            point = {
                key: axis[asked[key]] if isinstance(axis, list) else _tidy(key, axis, asked[key])
                for key, axis in self.axes.items()
            }
            if point not in known:
                return point
        return next(point for point in self.draws(len(known) + 1, seed) if point not in known)


def _tidy(key: str, axis: Range, value: float) -> float:
    if field_types(Config)[key] is int:
        return round(value)
    return min(max(float(f"{value:.4g}"), axis.low), axis.high)
