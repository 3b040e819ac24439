"""Asking a Tune searcher for settings that the sweep has not tried."""

from contextlib import suppress
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from raysegda.config.loading import Settings
from raysegda.errors import InputError
from raysegda.sweep.space import identity, plain
from raysegda.sweep.spec import Sweep
from raysegda.sweep.trial import SCORE

MAX_REPEATS = 20


class Proposer:
    """`search_alg`, or else Optuna. It also learns the settings that it did not propose."""

    def __init__(self, sweep: Sweep, storage: str) -> None:
        self._space, self._seed = sweep.file.space, sweep.options.search_seed
        self._domains = {
            key: tune.choice(axis) if isinstance(axis, list) else axis
            for key, axis in self._space.axes.items()
        }
        self._ended: dict[str, tuple[Settings, Any]] = {}  # with their last results
        self._told: set[str] = set()
        self._asked: dict[str, str] = {}  # by Tune's id of a trial, the searcher's
        given = self._given = sweep.tuning.search_alg
        if isinstance(given, Searcher):
            given.set_search_properties(given.metric or SCORE, given.mode or "max", self._domains)
        elif given:  # BasicVariantGenerator is no Searcher: it makes whole trials.
            draws: Any = {"config": self._domains, "num_samples": 10**9, "storage_path": storage}
            given.add_configurations(tune.Experiment("draws", tune.Trainable, **draws))

    def _optuna(self, tried: int) -> Searcher:
        """A new one for each proposal, so that a resumed sweep proposes the same."""
        from optuna.samplers import TPESampler
        from ray.tune.search.optuna import OptunaSearch

        self._told.clear()
        sampler = TPESampler(seed=hash((self._seed, tried)) % 2**32, n_startup_trials=2)
        space = OptunaSearch.convert_search_space(self._domains)
        return OptunaSearch(space, SCORE, "max", sampler=sampler)

    def propose(self, trial_id: str, tried: list[Settings]) -> Settings | None:
        """None if the searcher has none for now."""
        searcher: Any = self._given or self._optuna(len(tried))
        known, learns = set(map(identity, tried)), isinstance(searcher, Searcher)
        for key in sorted(self._ended.keys() - self._told) if learns else []:
            point, result = self._ended[key]
            score, pruned = result.get(searcher.metric), not result.get("finished")
            with suppress(NotImplementedError, ValueError):  # It can do without.
                searcher.add_evaluated_point(point, score, pruned=pruned)
            self._told.add(key)
        # A seeded searcher begins a resumed sweep with the points that it gave before.
        for attempt in range(len(tried) + MAX_REPEATS):
            asked = f"{trial_id}-{attempt}" if attempt else trial_id
            if learns:
                point = searcher.suggest(asked)
            else:
                point = (drawn := searcher.next_trial()).config
                searcher.on_trial_complete(drawn.trial_id)
            if point in (None, Searcher.FINISHED):
                return None
            if identity(point := self._checked(point)) not in known:
                self._asked |= {trial_id: asked} if learns and self._given else {}
                return point
            searcher.on_trial_complete(asked, self._ended.get(identity(point), (None, None))[1])
        draws = self._space.draws(len(tried) + 1, self._seed)
        return next(point for point in draws if identity(point) not in known)

    def _checked(self, point: Settings) -> Settings:
        axes = self._space.axes
        pinned = {key: a[0] for key, a in axes.items() if isinstance(a, list) and len(a) == 1}
        if (point := plain(point) | pinned).keys() != axes.keys():
            raise InputError(
                f"search_alg proposes {', '.join(point)}, but the sweep's `space` has "
                f"{', '.join(axes) or 'no keys'}. Give the same dotted keys in `space`."
            )
        return self._space.tidied({key: point[key] for key in axes})

    def on_trial_result(self, trial_id: str, result: Settings) -> None:
        if trial_id in self._asked:
            self._given.on_trial_result(self._asked[trial_id], result)

    def on_trial_complete(self, trial_id: str, point: Settings, result: Any, error: bool) -> None:
        self._ended[identity(point)] = point, result or {}
        if trial_id in self._asked:
            self._given.on_trial_complete(self._asked.pop(trial_id), result, error)
            self._told.add(identity(point))
