"""A sweep under way: it admits settings, and says which job comes next."""

from collections import Counter
from collections.abc import Iterable

from raysegda.config.criteria import metric_of
from raysegda.config.experiment import Experiment
from raysegda.config.schema import Config
from raysegda.runs.directory import OVER
from raysegda.runtime.experiments import experiment_for
from raysegda.sweep import sharing
from raysegda.sweep.directory import SweepDirectory
from raysegda.sweep.job import Job, Member
from raysegda.sweep.spec import Setting, Sweep
from raysegda.tracking.runs import MirroredRun, TrackedRun
from raysegda.tracking.store import Store


def experiments_of(
    sweep: Sweep, settings: Iterable[Setting], directory: SweepDirectory
) -> dict[str, Experiment]:
    """By trial. Their source models must be trained already."""

    def located(config: Config) -> Config:
        if source := sweep.source_of(config):
            init = str(directory.trial(source.trials[0].name).path)
            return config.model_copy(
                update={"model": config.model.model_copy(update={"init": init})}
            )
        return config

    trials = [trial for setting in settings for trial in setting.trials]
    return {
        t.name: experiment_for(located(t.config), directory.trial(t.name), directory.path)
        for t in trials
    }


class Campaign:
    def __init__(self, sweep: Sweep, directory: SweepDirectory, store: Store, whole: bool) -> None:
        self.sweep, self.directory, self.store, self._whole = sweep, directory, store, whole
        self.parent = TrackedRun(store, directory.mlflow_run_id(), directory.path.name)
        self.settings = list(sweep.planned)
        self.mirrors: dict[str, MirroredRun] = {}  # by display name
        self.jobs: list[Job] = []
        self._waiting: list[Job] = []
        self._proposals = 0
        self._describe()

    def _describe(self) -> None:
        tracking = {"mlflow_run_id": self.parent.id, "mlflow_url": self.store.runs_url()}
        self.directory.describe(self.sweep, self.settings, tracking, self._whole)

    def admit(self, settings: list[Setting], experiments: dict[str, Experiment]) -> None:
        """Claim the trials' directories, reuse what is paid for, and queue the rest."""
        prefixes = sharing.shared_prefixes(experiments, self.sweep.keys)
        jobs = []
        for setting in settings:
            members = []
            for trial in setting.trials:
                run = self.directory.trial(trial.name)
                values = setting.values.values() if setting.role == "swept" else []
                title = " ".join([trial.name, *(str(v) for v in values if v is not None)])
                self.mirrors[title] = MirroredRun(
                    self.store, run, experiments[trial.name], self.parent
                )
                places = {
                    s: self.directory.prefixes / key for s, key in prefixes[trial.name].items()
                }
                members.append(Member(run, places))
            metric = metric_of(self.sweep.criterion)
            if rungs := self.sweep.rungs(setting):
                jobs.append(Job(setting.name, members, rungs, metric))
            else:
                jobs += [Job(member.run.path.name, [member], {}, metric) for member in members]
        self.jobs += jobs
        self._waiting += _leaders_first([job for job in jobs if self._is_unpaid(job)])

    def open_proposals(self) -> None:
        self._proposals = self.sweep.proposals

    def _is_unpaid(self, job: Job) -> bool:
        for member in job.open_members() if self.sweep.options.reuse else []:
            sharing.reuse(member.run)
        return bool(job.open_members())

    def has_more(self) -> bool:
        return bool(self._waiting or self._proposals)

    def next_job(self, running: Iterable[Job]) -> Job | None:
        """None if there is none, or if each of the rest is the twin of one that is running."""
        busy = {key for job in running for key in _keys(job)}
        while True:
            if not self._waiting and self._proposals:
                self._propose()
                continue
            job = next((job for job in self._waiting if busy.isdisjoint(_keys(job))), None)
            if job is None:
                return None
            self._waiting.remove(job)
            if self._is_unpaid(job):
                return job

    def _propose(self) -> None:
        """A stopped or failed setting counts as no better than the worst that has a score."""
        state, criterion = self.directory.state(), self.sweep.criterion
        cells = [cell for cell in state.cells if cell.role == "swept"]
        worst = min((m for cell in cells if (m := cell.mean(criterion)) is not None), default=0) - 1
        tried = []
        for cell in cells:
            mean = cell.mean(criterion)
            ended = all(trial.progress.status in (*OVER, "failed") for trial in cell.trials)
            tried.append((cell.values, worst if mean is None and ended else mean))
        values = self.sweep.file.space.proposal(tried, self.sweep.options.search_seed)
        setting = self.sweep.setting(f"{len(cells):03d}", values)
        experiments = experiments_of(self.sweep, [setting], self.directory)
        self.settings.append(setting)
        self._proposals -= 1
        self._describe()
        self.admit([setting], experiments)

    def conclude(self, jobs: Iterable[Job]) -> None:
        """Offer what they finished to other sweeps, and free their disk. Safe to repeat."""
        for job in jobs:
            job.drop_spent_checkpoints()
            for run in job.runs:
                if not run.inheritance().whole:
                    sharing.offer(run)
        self._drop_surplus_models()

    def _drop_surplus_models(self) -> None:
        if not (limit := self.sweep.options.keep_models):
            return
        sources = {t.name for s in self.settings if s.role == "source" for t in s.trials}
        runs = [r for job in self.jobs for r in job.runs if r.path.name not in sources]
        held = [run for run in runs if run.model.exists() and run.result()]
        metric = metric_of(self.sweep.criterion)
        for run in sorted(held, key=lambda run: -run.final_metrics().get(metric, 0))[limit:]:
            run.model.unlink()


def _keys(job: Job) -> set[str]:
    return {sharing.run_key(run.experiment()) for run in job.runs}


def _leaders_first(jobs: list[Job]) -> list[Job]:
    """One job of each family of forks before any second one, which then finds its checkpoint."""
    seen: Counter[object] = Counter()

    def turn(job: Job) -> int:
        prefixes = job.members[0].prefixes
        family = prefixes[min(prefixes)] if prefixes else job.name
        seen[family] += 1
        return seen[family]

    return sorted(jobs, key=turn)
