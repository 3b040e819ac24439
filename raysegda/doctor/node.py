"""Examining one kind of node."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from raysegda.config.experiment import Experiment
from raysegda.config.loading import as_settings, build
from raysegda.config.schema import Config
from raysegda.doctor.estimate import Parts, total_parts
from raysegda.doctor.findings import Check, Mode, NodeReport, Status
from raysegda.doctor.subject import Subject
from raysegda.errors import TrainingError
from raysegda.runtime.capacity import Slots
from raysegda.runtime.fit import MEASURE
from raysegda.runtime.node_preflight import files_read
from raysegda.runtime.probing import NodeKind, Processes, copied_to, processes_on
from raysegda.storage.provenance import code_version
from raysegda.storage.retry import WAITS
from raysegda.train.agreement import TOLERANCE, difference
from raysegda.train.measuring import Measurement

MACHINE = "raysegda.doctor.machine"
MODES = {  # the first is the plainest
    "eager": {"train.graphs": False, "train.compile": False},
    "CUDA graphs": {"train.graphs": True, "train.compile": False},
    "compiled": {"train.graphs": True, "train.compile": True},
}
ANSWER_SECONDS = 90
# Of steps, for all the sizes of trial together and for each at least.
STEP_SECONDS, MIN_STEP_SECONDS = 6, 1.5
FASTER_STEP_SECONDS = 4
MIN_COMPILE_SECONDS = 20
# A smaller gain is within the noise of these timings.
WORTHWHILE = 0.95


@dataclass
class Examination:
    kind: NodeKind
    subject: Subject
    slots: Slots
    start_up: float  # the seconds to check the input, and to start Ray and the workers
    deadline: float  # for compiling, by time.monotonic
    report: NodeReport = field(init=False)

    def __post_init__(self) -> None:
        self.report = NodeReport(self.kind.resources, len(self.kind.ids))
        self.has_gpu, self.on_gpu = bool(self.kind.resources.get("GPU")), self.slots.gpus > 0
        self.gpus = self.slots.gpus if self.has_gpu else 0
        # As many processes as would share a card or a CPU node, since they slow each other down.
        workers = self.slots.trials * self.slots.workers
        beside = 1 / self.gpus if self.gpus else self.kind.resources["CPU"] // self.slots.threads
        self.copies = max(min(round(beside), workers), 1)
        self.first = self.subject.groups[0].experiment

    def run(self, scratch: Path) -> NodeReport:
        """`scratch` holds the files that were made for the subject."""
        try:
            with copied_to(self.kind.ids[0], scratch):
                self._examine()
        except TimeoutError:
            detail = f"No answer in {ANSWER_SECONDS} s. See `ray status` for what holds its GPUs."
            self.report.checks.append(Check("node", "failed", detail))
        except TrainingError as error:
            self.report.checks.append(Check("steps", "failed", str(error)))
        return self.report

    def _examine(self) -> None:
        with processes_on(self.kind.ids[0], self.copies, self.gpus) as processes:
            if not self._is_healthy(processes) or (self.on_gpu and not self.has_gpu):
                return
            found = self._eager(processes)
            self.report.modes.append(self._replayed(processes, found))
        self.report.modes.append(self._compiled(found))
        self.report.recommended = recommended(self.report.modes)
        if max(self.report.trials_that_fit or 0, 1) < self.copies:
            detail = f"{self.copies} trials at once do not fit. Lower sweep.concurrent."
            status: Status = "failed" if self.on_gpu else "warning"
            self.report.checks.append(Check("memory", status, detail))

    def _is_healthy(self, processes: Processes) -> bool:
        report = self.report
        report.facts = processes.call(f"{MACHINE}:facts", seconds=ANSWER_SECONDS)
        device = self.has_gpu, self.on_gpu, self.first.config.train.device
        files = sorted(files_read(group.experiment.config for group in self.subject.groups))
        report.checks.append(processes.first.call(f"{MACHINE}:check_device", *device))
        report.checks += processes.first.call(f"{MACHINE}:check_storage", files, code_version())
        return all(check.status != "failed" for check in report.checks)

    def _eager(self, processes: Processes) -> list[Measurement]:
        report, groups = self.report, self.subject.groups
        report.device = report.facts["gpu"] if self.on_gpu else "CPU"
        WAITS.warning("Timing some steps on the %s.", report.device)
        seconds = max(STEP_SECONDS / len(groups), MIN_STEP_SECONDS)
        found = [self._measure(processes, MEASURE, g.experiment, "eager", seconds) for g in groups]
        gap = processes.first.call(f"{MACHINE}:gap_to_cpu", self.first, self.on_gpu)
        mode = self._mode("eager", found, gap, "the CPU's in fp32")
        remedy = "" if mode.agrees else " Try train.precision=fp32, and report this with --json."
        report.checks.append(Check("losses", "ok" if mode.agrees else "failed", mode.note + remedy))
        report.modes.append(mode)
        report.trials_at_once = self.slots.trials
        return found

    def _replayed(self, processes: Processes, eager: list[Measurement]) -> Mode:
        name = "CUDA graphs"
        if not self.on_gpu:
            return Mode(name, self._setting(name), "Needs a GPU.")
        mode = self._faster(name, eager, partial(self._measure, processes, MEASURE))
        if not mode.agrees and self.first.config.train.graphs:
            detail = f"{mode.note} Set train.graphs=false, and report this with --json."
            self.report.checks.append(Check("graphs", "failed", detail))
        return mode

    def _compiled(self, eager: list[Measurement]) -> Mode:
        name, seconds = "compiled", self.deadline - time.monotonic()
        late = Mode(name, self._setting(name), "Not measured in time. Allow more with --minutes.")
        if seconds < MIN_COMPILE_SECONDS:
            return late
        WAITS.warning("Trying %s, for up to %d s.", late.setting, seconds)
        try:
            with processes_on(self.kind.ids[0], self.copies, self.gpus) as processes:
                function = f"{MACHINE}:measure_compiled"
                measure = partial(self._measure, processes, function, limit=seconds)
                return self._faster(name, eager, measure)
        except TimeoutError:
            return late

    def _faster(
        self, name: str, eager: list[Measurement], measure: Callable[..., Measurement]
    ) -> Mode:
        try:
            own = measure(self.first, name, FASTER_STEP_SECONDS)
        except TrainingError as error:
            lines = str(error).splitlines()
            cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
            return Mode(name, self._setting(name), f"Failed: {cause}", agrees=False)
        # Only the commonest size of trial is tried. The others are taken to gain as much.
        found = [_sped_up(each, eager[0], own) for each in eager]
        return self._mode(name, found, difference(own.losses, eager[0].losses), "eager's")

    def _setting(self, mode: str) -> str:
        graphs_off = mode == "eager" and self.on_gpu
        compiles = str(MODES[mode]["train.compile"]).lower()
        return "train.graphs=false" if graphs_off else f"train.compile={compiles}"

    def _is_as_given(self, mode: str) -> bool:
        train = self.first.config.train
        return mode == ("compiled" if train.compile else "CUDA graphs" if train.graphs else "eager")

    def _measure(
        self,
        processes: Processes,
        function: str,
        experiment: Experiment,
        mode: str,
        seconds: float,
        limit: float | None = None,
    ) -> Measurement:
        config = build(Config, as_settings(experiment.config) | MODES[mode])
        arguments: Any = replace(experiment, config=config), self.on_gpu, self.slots.threads
        return processes.call(function, *arguments, seconds, seconds=limit)

    def _mode(self, name: str, found: list[Measurement], gap: tuple[float, str], of: str) -> Mode:
        parts, agrees = self._parts(found), gap[0] <= TOLERANCE
        # Eager stands in for the mode that is asked for, unless that is measured.
        if name == "eager" or self._is_as_given(name):
            self.report.trials_that_fit = min(each.trials_that_fit for each in found)
            self.report.estimate_parts = parts
            self.report.estimate_seconds = sum(parts.values())
        note = f"The losses are within {gap[0]:.1%} of {of}."
        note = note if agrees else f"{gap[1]} is {gap[0]:.0%} off {of}."
        figures = found[0].pace.step, found[0].peak_bytes / 1e9, sum(parts.values())
        return Mode(name, self._setting(name), note, agrees, *figures)

    def _parts(self, found: Sequence[Measurement]) -> Parts:
        pairs = zip(self.subject.groups, found, strict=True)
        groups = [(group.experiment.config, group.trials, each) for group, each in pairs]
        return total_parts(groups, self.slots, self.copies, self.start_up)


def recommended(modes: Sequence[Mode]) -> str | None:
    """None if eager itself disagrees, as the others are compared with it."""
    best, seconds = None, math.inf
    for mode in modes if modes[0].agrees else []:
        if mode.agrees and mode.total_seconds and mode.total_seconds < WORTHWHILE * seconds:
            best, seconds = mode.setting, mode.total_seconds
    return best


def _sped_up(found: Measurement, eager: Measurement, faster: Measurement) -> Measurement:
    pace = replace(
        found.pace,
        step=found.pace.step * faster.pace.step / eager.pace.step,
        source_step=found.pace.source_step * faster.pace.source_step / eager.pace.source_step,
        warming=faster.pace.warming,
    )
    needed = found.needed_bytes * faster.needed_bytes // eager.needed_bytes
    return replace(found, pace=pace, peak_bytes=faster.peak_bytes, needed_bytes=needed)
