"""Checking that trials which share a card fit on it, before any of them trains."""

from collections.abc import Iterable

from raysegda.config.experiment import Experiment
from raysegda.errors import InputError, TrainingError
from raysegda.runtime.capacity import Slots
from raysegda.runtime.probing import node_kinds, processes_on, shape_of
from raysegda.storage.retry import WAITS

MEASURE = "raysegda.train.measuring:measure"


def check_fit(experiments: Iterable[Experiment], slots: Slots) -> None:
    """The largest trial must fit in its share, as all that run at once may be like it."""
    if not 0 < slots.gpus < 1:
        return
    sharing, shapes = round(1 / slots.gpus), {shape_of(e.config): e for e in experiments}
    WAITS.warning("Checking that %d trials fit on a GPU.", sharing)
    # With no card up yet, the autoscaler chooses one.
    nodes: list[str | None] = [kind.ids[0] for kind in node_kinds() if kind.resources.get("GPU")]
    for node in nodes or [None]:
        try:
            with processes_on(node, 1, slots.gpus) as process:
                found = [process.call(MEASURE, e, True, slots.threads, 0) for e in shapes.values()]
        except TrainingError as error:
            raise InputError(f"A trial cannot take its first steps on the GPU: {error}") from error
        largest = max(found, key=lambda each: each.needed_bytes, default=None)
        if largest and largest.trials_that_fit < sharing:
            cards = -(-slots.trials // sharing)
            raise InputError(
                f"sweep.concurrent puts {sharing} trials on a GPU of "
                f"{largest.available_bytes / 1e9:.1f} GB, but the largest needs "
                f"{largest.needed_bytes / 1e9:.1f} GB. Set sweep.concurrent="
                f"{cards * max(largest.trials_that_fit, 1)}, or save memory with "
                "train.recompute=true."
            )
