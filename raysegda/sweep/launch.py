"""From a sweep file to finished trials, tables and a registered model."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from raysegda.config.experiment import Experiment
from raysegda.config.rules import check_combination
from raysegda.data.dataset import Dataset
from raysegda.errors import InputError, TrainingError
from raysegda.runs.directory import OVER, RESULT_FILE
from raysegda.runs.resolve import check_dataset, open_datasets
from raysegda.runtime.experiments import check_inputs
from raysegda.storage.files import MODEL_FILE, copy_file, remove_tree
from raysegda.storage.locks import exclusive
from raysegda.storage.provenance import code_version
from raysegda.sweep.campaign import Campaign, experiments_of
from raysegda.sweep.directory import REPORTS, SweepDirectory
from raysegda.sweep.spec import Setting, Sweep
from raysegda.sweep.state import SweepState
from raysegda.tracking.registry import Registration, check_name, register
from raysegda.tracking.store import Store

# The benchmarks' copies differ by a few frames.
WHOLE_SHARE = 0.99

Reporter = Callable[[SweepDirectory], SweepState]


def run_sweep(
    sweep: Sweep, out: Path, name: str | None, write_report: Reporter
) -> tuple[SweepState, Registration | None]:
    directory = SweepDirectory(out)
    if name is not None:
        check_name(name)
    datasets = _checked_datasets(sweep, name)
    whole = all(len(d) >= WHOLE_SHARE * (d.manifest.official_count or 2 * len(d)) for d in datasets)
    with exclusive(directory.path):
        sweep = directory.continued(sweep)
        sources = [setting for setting in sweep.planned if setting.role == "source"]
        rest = [setting for setting in sweep.planned if setting.role != "source"]
        # With its source models trained, everything is checked before anything is changed.
        trained = all(directory.trial(setting.trials[0].name).result() for setting in sources)
        stages = [sweep.planned] if trained else [sources, rest]
        first = _checked_experiments(sweep, stages[0], directory)
        for dataset in datasets if not trained else []:
            dataset.verify()
        campaign = Campaign(sweep, directory, Store(), whole)
        status = "failed"
        try:
            _run_stages(campaign, stages, first)
            if all(
                mirror.directory.progress().status in OVER for mirror in campaign.mirrors.values()
            ):
                status = "finished"
                remove_tree(directory.prefixes)
        except (KeyboardInterrupt, SystemExit):
            status = "interrupted"
            raise
        finally:
            state = _conclude(campaign, status, write_report)
        if name is None or state.best is None:
            return state, None
        chosen_by = f"{state.chosen_by}, in a sweep"
        return state, register(campaign.store, state.best.run, name, chosen_by, state.criterion)


def _checked_datasets(sweep: Sweep, name: str | None) -> list[Dataset]:
    """Also those of trials that wait for a source model, and so cannot be resolved yet."""
    everything: dict[str, Dataset] = {}
    scored_on: set[str] = set()
    for setting in sweep.planned:
        config = setting.configs[0]
        check_combination(config)
        datasets = open_datasets(config)
        everything |= {dataset.location: dataset for dataset in datasets.values()}
        if source := sweep.source_of(config):
            classes = open_datasets(source.configs[0])["data.source"].manifest.classes
            for key, dataset in datasets.items():
                check_dataset(dataset, classes, "data.source", needs_labels=key != "data.target")
        if setting.role == "swept":
            key = "data.val" if sweep.criterion == "miou" else "data.target"
            if key not in datasets and (key == "data.val" or sweep.options.asha.rungs):
                raise InputError(f"Choosing by {sweep.criterion} needs {key}. Set {key}=DIR.")
            scored_on |= {datasets[key].manifest.fingerprint} if key in datasets else set()
    if len(scored_on) > 1 and (name or sweep.options.asha.rungs or sweep.options.keep_models):
        raise InputError(
            "The trials are scored on different data, so none is the best. Leave out --register, "
            "`asha` and `keep_models`, or sweep one dataset at a time."
        )
    return list(everything.values())


def _checked_experiments(
    sweep: Sweep, settings: list[Setting], directory: SweepDirectory
) -> dict[str, Experiment]:
    experiments = experiments_of(sweep, settings, directory)
    check_inputs(
        [e for n, e in experiments.items() if directory.trial(n).progress().status not in OVER]
    )
    return experiments


def _run_stages(
    campaign: Campaign, stages: list[list[Setting]], first: dict[str, Experiment]
) -> None:
    sweep, directory = campaign.sweep, campaign.directory
    with ExitStack() as stack:
        running = None
        for settings in stages:
            last, experiments = settings is stages[-1], first
            if settings is not stages[0]:
                _refuse_failed_sources(campaign)
                experiments = _checked_experiments(sweep, settings, directory)
            campaign.admit(settings, experiments)
            if last:
                campaign.open_proposals()
            if not campaign.has_more():
                continue
            # Imported late, so that a finished sweep returns without loading Ray.
            from raysegda.runtime.watch import watched_pool
            from raysegda.sweep.tuning import run_jobs

            if running is None:
                axes = sweep.file.space.axes
                campaign.parent.describe(axes, {"code_version": code_version()})
                campaign.parent.set_status("unfinished")
                # The whole sweep's count, so that a resumed one gives each trial the same threads.
                wanted, train = sweep.job_count, sweep.trials[0].config.train
                running = stack.enter_context(
                    watched_pool(
                        campaign.mirrors, directory.path, train, wanted, sweep.options.concurrent
                    )
                )
            run_jobs(campaign, running[0], running[1].trials, last)


def _refuse_failed_sources(campaign: Campaign) -> None:
    for mirror in campaign.mirrors.values():
        run = mirror.directory
        if not run.result():
            raise TrainingError(f"{run.path.name} failed: {run.error.read_bytes().decode()}")


def _conclude(campaign: Campaign, status: str, write_report: Reporter) -> SweepState:
    directory, parent = campaign.directory, campaign.parent
    for mirror in campaign.mirrors.values():
        mirror.close()
    parent.set_status(status)
    # A job that ended just as the sweep was broken off has not been concluded.
    campaign.conclude(campaign.jobs)
    state = write_report(directory)
    if best := state.best:
        # The sweep's directory then serves as a MODEL.
        for file in (MODEL_FILE, RESULT_FILE):
            copy_file(best.run.path / file, directory.path / file)
        score = {f"best_{state.criterion}": best.score(state.criterion)}
        parent.describe({}, {"best_trial": best.name, "chosen_by": state.chosen_by} | score)
    for file in REPORTS:
        parent.attach(directory.path / file)
    return state
