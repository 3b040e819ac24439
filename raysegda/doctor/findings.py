"""What the doctor found. `dataclasses.asdict` of it is the record for a bug report."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str  # with the remedy, unless it is ok


@dataclass(frozen=True)
class Mode:
    """One way to run the step. Its figures are None if it was not measured."""

    name: str
    setting: str
    note: str = ""
    agrees: bool | None = None  # eager with the CPU in fp32, and the others with eager
    step_seconds: float | None = None
    peak_gb: float | None = None
    total_seconds: float | None = None  # of the whole run or sweep


@dataclass
class NodeReport:
    """Of one kind of node."""

    resources: dict[str, float]
    count: int
    facts: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    # The rest is filled where the run would train.
    device: str | None = None
    modes: list[Mode] = field(default_factory=list)
    recommended: str | None = None  # the setting of the fastest mode that agrees
    estimate_seconds: float | None = None  # with the settings as given
    estimate_parts: dict[str, float] = field(default_factory=dict)
    trials_at_once: int | None = None
    trials_that_fit: int | None = None  # on a card, or in a CPU node's memory


@dataclass
class Diagnosis:
    version: str
    subject: str
    trials: int
    settings: dict[str, Any]  # of the first trial, with `auto` settled
    notes: list[str]
    checks: list[Check]
    nodes: list[NodeReport]

    @property
    def ok(self) -> bool:
        checks = [*self.checks, *(check for node in self.nodes for check in node.checks)]
        return all(check.status != "failed" for check in checks)
