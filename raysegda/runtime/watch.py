"""While Ray trains, the driver copies the runs' files to MLflow and to the display."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from raysegda.config.schema import TrainSettings
from raysegda.runs.directory import OVER, Progress
from raysegda.runtime.capacity import Slots, divide, possible_nodes
from raysegda.runtime.cluster import ray_session
from raysegda.runtime.display import Row, progress_display
from raysegda.runtime.output import output_to
from raysegda.runtime.pool import WorkerPool, worker_pool
from raysegda.runtime.reach import check_nodes, files_of
from raysegda.tracking.runs import MirroredRun

POLL_SECONDS = 1.0
LOG_FILE = "ray.log"


@contextmanager
def watched_pool(
    runs: Mapping[str, MirroredRun],
    directory: Path,
    train: TrainSettings,
    wanted: int = 1,
    limit: int | None = None,
) -> Iterator[tuple[WorkerPool, Slots]]:
    """Workers for `runs`, which are keyed by display name and may be added to meanwhile."""
    with output_to(directory / LOG_FILE) as console, ray_session():
        slots = divide(possible_nodes(), train, wanted, limit)
        check_nodes(str(directory), files_of(run.experiment.config for run in runs.values()))
        # The runs are closed first: if Ray is being killed too, it may take this process along.
        with worker_pool(slots) as crews, _following(runs, console):
            yield crews, slots


@contextmanager
def _following(runs: Mapping[str, MirroredRun], console: Console) -> Iterator[None]:
    over, warned = threading.Event(), set[str]()
    standings: dict[str, Progress] = {}

    def row(name: str, run: MirroredRun) -> Row:
        if name not in standings or standings[name].status not in OVER:
            standings[name] = run.directory.progress()
        return Row(name, run.experiment.config.train.steps, standings[name])

    def mirror() -> None:
        for run in list(runs.values()):
            run.sync()
            if (warning := run.tags.get("warning")) and warning not in warned:
                warned.add(warning)
                console.print(warning, style="yellow", soft_wrap=True)

    def repeat(work: Callable[[], None]) -> None:
        while not over.wait(POLL_SECONDS):
            try:
                work()
            except Exception:  # Training goes on; the next round does what is missing.
                logging.getLogger(__name__).exception("Could not follow the runs")

    with progress_display(console) as show:

        def display() -> None:
            show([row(*item) for item in list(runs.items())])

        # Apart, so that a slow MLflow server does not freeze the display.
        threads = [
            threading.Thread(target=repeat, args=(w,), daemon=True) for w in (mirror, display)
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            over.set()
            for thread in threads:
                thread.join()
            display()
            for run in runs.values():
                run.close()
            mirror()
