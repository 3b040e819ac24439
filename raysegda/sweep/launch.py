"""From a sweep to finished trials, tables and a registered model."""

import csv
import io
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from raysegda.config.criteria import LABEL_FREE
from raysegda.config.experiment import Experiment
from raysegda.config.rules import check_combination
from raysegda.data.dataset import Dataset
from raysegda.errors import InputError
from raysegda.runs.directory import OVER, RESULT_FILE
from raysegda.runs.resolve import check_dataset, open_datasets
from raysegda.runtime.experiments import check_inputs
from raysegda.storage.files import MODEL_FILE, copy_file, read_json, remove_tree
from raysegda.storage.locks import exclusive
from raysegda.storage.provenance import code_version
from raysegda.sweep.controller import SweepController, experiments_of
from raysegda.sweep.directory import REPORTS, SweepDirectory
from raysegda.sweep.spec import RANDOM_BEFORE_OPTUNA, Rungs, Setting, Sweep, Tuning, check_axes_act
from raysegda.sweep.state import Choice, SweepState
from raysegda.tracking.registry import Registration, check_name, register
from raysegda.tracking.store import Store

# The benchmarks' copies differ by a few frames.
WHOLE_SHARE = 0.99

Reporter = Callable[[SweepDirectory], SweepState]
Checked = tuple[dict[str, Experiment], Rungs]
Chooser = Callable[[SweepState], Choice | None]


def run_sweep(
    sweep: Sweep,
    directory: SweepDirectory,
    name: str | None,
    write_report: Reporter,
    choose: Chooser | None = None,
) -> tuple[SweepState, Registration | None, Any]:
    """Also returns Tune's ResultGrid, unless there was nothing to train."""
    if sweep.tuning != Tuning():
        from raysegda.sweep.tuning import check_tuning

        check_tuning(sweep)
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
        first = _checked_experiments(sweep, stages[0], directory, trained)
        for dataset in datasets if not trained else []:
            dataset.verify()
        controller = SweepController(sweep, directory, Store(), whole)
        status = "failed"
        try:
            results = _run_stages(controller, stages, first)
            if not any(trial.open_runs() for trial in controller.trials):
                status = "finished"
                remove_tree(directory.prefixes)
            if choose and (choice := choose(directory.state())):
                directory.keep(choice)
        except (KeyboardInterrupt, SystemExit):
            status = "interrupted"
            raise
        finally:
            state = _conclude(controller, status, write_report, needs_choice=bool(choose))
        if (best := state.best) and not best.run.model.exists():
            raise InputError(
                f"The best trial is now {best.name}, whose model was not kept. Remove "
                f"{best.run.path}, and repeat the command to train it again."
            )
        if name is None or best is None:
            return state, None, results
        why = f"{state.chosen_by}, in a sweep"
        return state, register(controller.store, best.run, name, why, state.criterion), results


def _checked_datasets(sweep: Sweep, name: str | None) -> list[Dataset]:
    """Also those of trials that wait for a source model, and so cannot be resolved yet."""
    everything: dict[str, Dataset] = {}
    scored_on: set[str] = set()
    stops = sweep.options.asha.rungs or sweep.tuning.scheduler
    for setting in sweep.planned + sweep.examples * (not sweep.swept):
        config = setting.configs[0]
        check_combination(config)
        datasets = open_datasets(config)
        everything |= {dataset.location: dataset for dataset in datasets.values()}
        if source := sweep.source_of(config):
            classes = open_datasets(source.configs[0])["data.source"].manifest.classes
            for key, dataset in datasets.items():
                ordered = dataset.in_class_order(classes)
                check_dataset(ordered, classes, "data.source", needs_labels=key != "data.target")
        if setting.role == "swept":
            key = "data.target" if sweep.criterion in LABEL_FREE else "data.val"
            if key not in datasets and (key == "data.val" or stops):
                raise InputError(f"Choosing by {sweep.criterion} needs {key}. Set {key}=DIR.")
            scored_on |= {datasets[key].manifest.fingerprint} if key in datasets else set()
    if len(scored_on) > 1 and (name or stops or sweep.options.keep_models):
        raise InputError(
            "The trials are scored on different data, so none is the best. Leave out --register, "
            "`asha` and `keep_models`, or sweep one dataset at a time."
        )
    return list(everything.values())


def _checked_experiments(
    sweep: Sweep, settings: list[Setting], directory: SweepDirectory, last: bool
) -> Checked:
    """Also the fair rungs: whether and when a key acts is certain only once `auto` is settled."""
    checked = list(settings)
    if last and sweep.tuning.search_alg and sweep.proposals:
        examples = sweep.examples[:RANDOM_BEFORE_OPTUNA]
        checked += [replace(example, name=f"example-{example.name}") for example in examples]
    found = experiments_of(sweep, checked, directory)
    swept = [found[s.trials[0].name].config for s in checked if s.role == "swept"]
    if not directory.trial(sweep.examples[0].trials[0].name).has_begun():
        check_axes_act(sweep, swept)
    check_inputs([e for n, e in found.items() if directory.trial(n).progress().status not in OVER])
    return {t.name: found[t.name] for s in settings for t in s.trials}, sweep.fair_rungs(swept)


def _run_stages(controller: SweepController, stages: list[list[Setting]], checked: Checked) -> Any:
    sweep, directory, running, results = controller.sweep, controller.directory, None, None
    with ExitStack() as stack:
        for settings in stages:
            last, results = settings is stages[-1], None
            if settings is not stages[0]:
                for source in controller.trials:
                    source.raise_failure()
                checked = _checked_experiments(sweep, settings, directory, last)
            experiments, controller.schedule.rungs = checked
            controller.admit(settings, experiments)
            if not (any(t.open_runs() for t in controller.waiting) or (last and sweep.proposals)):
                continue
            # Imported late, so that a finished sweep returns without loading Ray.
            from raysegda.runtime.watch import watched_pool
            from raysegda.sweep.tuning import run_trials

            if running is None:
                axes = {k: getattr(a, "domain_str", a) for k, a in sweep.file.space.axes.items()}
                controller.parent.describe(axes, {"code_version": code_version()})
                controller.parent.set_status("unfinished")
                # The whole sweep's count, so that a resumed one gives each trial the same threads.
                wanted, limit = sweep.run_count, sweep.options.concurrent
                train = sweep.examples[0].configs[0].train
                running = stack.enter_context(
                    watched_pool(controller.mirrors, directory.path, train, wanted, limit)
                )
            results = run_trials(controller, running[0], running[1].trials, last)
    if results is None and sweep.tuning.callbacks:
        from raysegda.sweep.tuning import replay

        return replay(directory, sweep.tuning.callbacks)
    return results


def _conclude(
    controller: SweepController, status: str, write_report: Reporter, needs_choice: bool
) -> SweepState:
    directory, parent = controller.directory, controller.parent
    for mirror in controller.mirrors.values():
        mirror.close()
    parent.set_status(status)
    # A trial that ended just as the sweep was broken off has not been concluded.
    controller.conclude(controller.trials)
    state = write_report(directory)
    if (best := state.best) and best.run.model.exists() and (state.choice or not needs_choice):
        # The sweep's directory then serves as a MODEL.
        outputs, details = directory.outputs(), state.choice.details if state.choice else {}
        with outputs.writing(MODEL_FILE) as partial:
            copy_file(best.run.model, partial)
        result = read_json(best.run.path / RESULT_FILE) | details
        outputs.write(RESULT_FILE, json.dumps(result, indent=2) + "\n")
        key, score = f"best_{state.criterion}", best.score(state.criterion)
        parent.describe({}, {"best_trial": best.name, "chosen_by": state.chosen_by, key: score})
        if score is not None:
            parent.client.log_metric(parent.id, key, score)
    for file in REPORTS:
        parent.attach(directory.path / file)
    # As MLflow's log_table stores one, but that would add the rows again after a resume.
    columns, *rows = csv.reader(io.StringIO((directory.path / "table.csv").read_bytes().decode()))
    parent.client.log_dict(parent.id, {"columns": columns, "data": rows}, "table.json")
    parent.describe({}, {"mlflow.loggedArtifacts": '[{"path": "table.json", "type": "table"}]'})
    return state
