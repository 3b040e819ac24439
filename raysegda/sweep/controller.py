"""A sweep under way: it admits settings, says which comes next, and tidies up after each."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache

from raysegda.config.criteria import metric_of
from raysegda.config.experiment import Experiment
from raysegda.config.loading import Settings
from raysegda.runs.directory import OVER
from raysegda.runtime.experiments import experiment_for
from raysegda.storage.provenance import code_version
from raysegda.sweep import sharing
from raysegda.sweep.directory import SweepDirectory
from raysegda.sweep.spec import Setting, Sweep
from raysegda.sweep.state import best_first, read_cells
from raysegda.sweep.trial import Schedule, SettingTrial
from raysegda.tracking.runs import MirroredRun, TrackedRun
from raysegda.tracking.store import Store


def experiments_of(
    sweep: Sweep, settings: Iterable[Setting], directory: SweepDirectory
) -> dict[str, Experiment]:
    """By run. Their source models must be trained already."""
    experiments = {}
    for trial in (trial for setting in settings for trial in setting.trials):
        config = trial.config
        if source := sweep.source_of(config):
            init = {"init": str(directory.trial(source.trials[0].name).path)}
            config = config.model_copy(update={"model": config.model.model_copy(update=init)})
        experiments[trial.name] = experiment_for(
            config, directory.trial(trial.name), directory.path
        )
    return experiments


class SweepController:
    def __init__(self, sweep: Sweep, directory: SweepDirectory, store: Store, whole: bool) -> None:
        self.sweep, self.directory, self.store, self._whole = sweep, directory, store, whole
        self.parent = TrackedRun(store, directory.mlflow_run_id(), directory.path.name)
        self.settings = list(sweep.planned)
        stops_anywhere = sweep.tuning.scheduler is not None
        self.schedule = Schedule(metric_of(sweep.criterion), stops_anywhere=stops_anywhere)
        self.mirrors: dict[str, MirroredRun] = {}  # by display name
        self.trials: list[SettingTrial] = []
        self.waiting: list[SettingTrial] = []
        self._plugins = {n for s in sweep.planned + sweep.examples for n in s.configs[0].plugins}
        self._code = code_version(*self._plugins)
        self._describe()

    def _describe(self) -> None:
        tracking = {"mlflow_run_id": self.parent.id, "mlflow_url": self.store.runs_url()}
        self.directory.describe(self.sweep, self.settings, tracking, self._whole)

    def admit(self, settings: list[Setting], experiments: dict[str, Experiment]) -> None:
        """Claim the runs' directories, reuse what is paid for, and queue the trials."""
        for name, prefixes in sharing.shared_prefixes(experiments).items():
            self.schedule.forks[name] = {s: self.directory.prefixes / prefixes[s] for s in prefixes}
        trials = [
            SettingTrial(self.directory.stored(s.name, s.role, s.values, s.seeds), self.schedule)
            for s in settings
        ]
        for trial in trials:
            values = trial.setting.values.values() if trial.stoppable else []
            for run in trial.runs:
                title = " ".join([run.path.name, *(str(v) for v in values if v is not None)])
                experiment = experiments[run.path.name]
                self.mirrors[title] = MirroredRun(self.store, run, experiment, self.parent)
            self._reuse(trial)
        self.trials += trials
        turns: Counter[object] = Counter()

        def turn(trial: SettingTrial) -> int:
            """Replays, then one of each family of forks. A second then finds its checkpoint."""
            forks = self.schedule.forks[trial.runs[0].path.name]
            turns[family := forks[min(forks)] if forks else trial] += 1
            return turns[family] if trial.open_runs() else 0

        # A finished source model is no trial of the search.
        due = [trial for trial in trials if trial.setting.role != "source" or trial.open_runs()]
        self.waiting = sorted(due, key=turn)

    def add(self, values: Settings) -> None:
        """Admit a searcher's proposal."""
        number = sum(setting.role == "swept" for setting in self.settings)
        setting = self.sweep.setting(f"{number:03d}", values)
        experiments = experiments_of(self.sweep, [setting], self.directory)
        self.settings.append(setting)
        self._describe()
        self.admit([setting], experiments)

    def _reuse(self, trial: SettingTrial) -> None:
        for run in trial.open_runs() if self.sweep.options.reuse else []:
            sharing.reuse(run)

    def next_trial(self, live: Collection[SettingTrial]) -> SettingTrial | None:
        """None if each that waits is the twin of a live one, whose runs it can then copy."""
        busy = {self._key(trial) for trial in live}
        trial = next((trial for trial in self.waiting if self._key(trial) not in busy), None)
        if trial:
            self.waiting.remove(trial)
            self._reuse(trial)
        return trial

    @staticmethod
    @lru_cache(maxsize=1024)  # Tune asks ten times a second.
    def _key(trial: SettingTrial) -> str:
        return sharing.run_key(trial.runs[0].experiment())

    def conclude(self, trials: Iterable[SettingTrial]) -> None:
        """Offer what they finished to other sweeps, and free their disk. Safe to repeat."""
        # Workers keep the plug-ins that they first imported, so after an edit nothing is certain.
        certain = code_version(*self._plugins) == self._code
        for run in (run for trial in trials for run in trial.runs):
            if run.progress().status in OVER:
                run.drop_checkpoints()
            if certain and not run.inheritance().whole:
                sharing.offer(run)
        if limit := self.sweep.options.keep_models:
            self._drop_surplus_models(limit)

    def _drop_surplus_models(self, limit: int) -> None:
        """A setting has no mean to go by until all its seeds have ended."""
        settings = [trial.setting for trial in self.trials if trial.setting.role != "source"]
        cells = read_cells(s for s in settings if any(run.model.exists() for run in s.runs))
        ended = [c for c in cells if all(t.progress.status in (*OVER, "failed") for t in c.trials)]
        ranked = [trial.run.model for trial in best_first(ended, self.sweep.criterion)]
        # Collapsed models are not ranked, and go first.
        models = dict.fromkeys(
            [*ranked, *(t.run.model for c in ended for t in c.trials if t.final)]
        )
        for model in [model for model in models if model.exists()][limit:]:
            model.unlink()
