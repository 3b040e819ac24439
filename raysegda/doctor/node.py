"""Examining one kind of node."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raysegda.config.experiment import Experiment
from raysegda.config.loading import as_settings, build
from raysegda.config.schema import Config
from raysegda.doctor.estimate import Parts, total_parts
from raysegda.doctor.findings import Check, Mode, NodeReport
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
MODES: dict[str, bool | str] = {"eager": False, "compiled": True, "CUDA graphs": "graphs"}
ANSWER_SECONDS = 90
# Of steps, for all the sizes of trial together and for each at least.
STEP_SECONDS, MIN_STEP_SECONDS = 6, 1.5
MIN_COMPILE_SECONDS = 20
# A smaller gain is within the noise of these timings.
WORTHWHILE = 0.95


@dataclass
class Examination:
    kind: NodeKind
    subject: Subject
    slots: Slots
    start_up: (
        float  # the seconds that the command took to check its input, and start Ray and the workers
    )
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
        self.report.modes += [self._compiled(name, found) for name in list(MODES)[1:]]
        self.report.recommended = recommended(self.report.modes)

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
        report.trials_that_fit = min(each.trials_that_fit for each in found)
        if max(report.trials_that_fit, 1) < self.copies:
            detail = f"{self.copies} trials at once do not fit. Lower sweep.concurrent."
            report.checks.append(Check("memory", "failed" if self.on_gpu else "warning", detail))
        return found

    def _compiled(self, name: str, eager: list[Measurement]) -> Mode:
        skipped, seconds = Mode(name, _setting(name)), self.deadline - time.monotonic()
        late = replace(skipped, note="Not measured in time. Allow more with --minutes.")
        if MODES[name] == "graphs" and not self.on_gpu:
            return replace(skipped, note="Needs a GPU.")
        if seconds < MIN_COMPILE_SECONDS:
            return late
        WAITS.warning("Trying %s, for up to %d s.", skipped.setting, seconds)
        try:
            with processes_on(self.kind.ids[0], self.copies, self.gpus) as processes:
                function = f"{MACHINE}:measure_compiled"
                own = self._measure(processes, function, self.first, name, STEP_SECONDS, seconds)
        except TimeoutError:
            return late
        except TrainingError as error:
            lines = str(error).splitlines()
            cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
            return replace(skipped, note=f"Failed: {cause}", agrees=False)
        # Only the commonest size of trial is compiled. The others are taken to gain as much.
        found = [_sped_up(each, eager[0], own) for each in eager]
        return self._mode(name, found, difference(own.losses, eager[0].losses), "eager's")

    def _measure(
        self,
        processes: Processes,
        function: str,
        experiment: Experiment,
        mode: str,
        seconds: float,
        limit: float | None = None,
    ) -> Measurement:
        config = build(Config, as_settings(experiment.config) | {"train.compile": MODES[mode]})
        arguments: Any = replace(experiment, config=config), self.on_gpu, self.slots.threads
        return processes.call(function, *arguments, seconds, seconds=limit)

    def _mode(self, name: str, found: list[Measurement], gap: tuple[float, str], of: str) -> Mode:
        parts, agrees = self._parts(found), gap[0] <= TOLERANCE
        if name == "eager" or MODES[name] == self.first.config.train.compile:
            self.report.estimate_parts = parts
            self.report.estimate_seconds = sum(parts.values())
        note = f"The losses are within {gap[0]:.1%} of {of}."
        note = note if agrees else f"{gap[1]} is {gap[0]:.0%} off {of}."
        figures = found[0].pace.step, found[0].peak_bytes / 1e9, sum(parts.values())
        return Mode(name, _setting(name), note, agrees, *figures)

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


def _setting(mode: str) -> str:
    return f"train.compile={str(MODES[mode]).lower()}"


def _sped_up(found: Measurement, eager: Measurement, compiled: Measurement) -> Measurement:
    pace = replace(
        found.pace,
        step=found.pace.step * compiled.pace.step / eager.pace.step,
        source_step=found.pace.source_step * compiled.pace.source_step / eager.pace.source_step,
        warming=compiled.pace.warming,
    )
    return replace(found, pace=pace, peak_bytes=compiled.peak_bytes)
