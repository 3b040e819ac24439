"""What makes two runs the same experiment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raysegda.config.loading import Settings, as_settings
from raysegda.config.schema import Config
from raysegda.errors import refuse

# Keys that change how a run is carried out and watched, but not what it learns.
OPERATIONAL_KEYS = (
    "data.root",
    "train.workers",
    "train.device",
    "train.threads",
    "train.deterministic",
    "train.recompute",
    "train.graphs",
    "train.compile",
    "train.checkpoint_every",
    "train.evaluate_every",
    "train.log_every",
)
# Keys that act only through the `auto` values that they settle.
SETTLING_KEYS = ("plan.minutes", "source.recipe")


@dataclass(frozen=True)
class Experiment:
    """A config with no `auto` left, and what it was resolved against."""

    config: Config
    classes: list[str]
    fingerprints: dict[str, str]  # by key, such as data.source
    init_run_id: str | None = None  # the MLflow run that trained model.init
    seen_val: int = 0  # images of data.val whose labels training reads: its score is not held out
    # The keys that were `auto`. None for a run of format 1, which did not say.
    automatic: list[str] | None = field(default=None, compare=False)

    def identity(self) -> Settings:
        """Files count by their content, so they may move."""
        contents = {key: f"content {value[:16]}" for key, value in self.fingerprints.items()}
        settings = as_settings(self.config) | contents
        left_out = (*OPERATIONAL_KEYS, *SETTLING_KEYS)
        return {key: value for key, value in settings.items() if key not in left_out}


def refuse_differences(directory: Path, saved: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    refuse(
        f"{directory} holds a different experiment. Choose another --out, or restore these keys:",
        [
            f"{key} was {saved.get(key)}, and is now {new.get(key)}"
            for key in sorted(saved.keys() | new.keys())
            if saved.get(key) != new.get(key)
        ],
    )
