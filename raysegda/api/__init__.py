"""The Python interface. Each command of the CLI is a call to one of these functions.

They raise `raysegda.errors.InputError` for input that cannot be used, before spending compute, and
`TrainingError` for a run that failed. Heavy imports are inside the functions, after the settings
are checked, so that a typo is reported at once.
"""

from raysegda.api.adaptation import AdaptOutcome, adapt, plan_adapt
from raysegda.api.datasets import prepare
from raysegda.api.demonstration import demo
from raysegda.api.diagnosis import doctor
from raysegda.api.distillation import distill
from raysegda.api.exporting import Export, export
from raysegda.api.foreign import save_pretrained
from raysegda.api.inference import Predictions, evaluate, load_model, predict
from raysegda.api.suggestion import Suggestions, suggest
from raysegda.api.sweeps import SweepOutcome, plan_sweep, report, sweep
from raysegda.api.tracking import promote, ui
from raysegda.api.training import TrainOutcome, train

__all__ = [
    "AdaptOutcome",
    "Export",
    "Predictions",
    "Suggestions",
    "SweepOutcome",
    "TrainOutcome",
    "adapt",
    "demo",
    "distill",
    "doctor",
    "evaluate",
    "export",
    "load_model",
    "plan_adapt",
    "plan_sweep",
    "predict",
    "prepare",
    "promote",
    "report",
    "save_pretrained",
    "suggest",
    "sweep",
    "train",
    "ui",
]
