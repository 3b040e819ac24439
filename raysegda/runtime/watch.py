"""While Ray trains, the driver copies the runs' files to MLflow and to the display."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import ray
from rich.console import Console

from raysegda.config.schema import TrainSettings
from raysegda.runs.directory import OVER, Progress
from raysegda.runtime import display
from raysegda.runtime.capacity import Slots, divide
from raysegda.runtime.cluster import ray_session
from raysegda.runtime.fit import check_fit
from raysegda.runtime.node_preflight import check_nodes
from raysegda.runtime.nodes import usable_nodes
from raysegda.runtime.output import output_to
from raysegda.runtime.pool import WorkerPool, worker_pool
from raysegda.storage.retry import WAITS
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
        slots = divide(usable_nodes(train, wanted, limit), train, wanted, limit)
        count, device = slots.trials * slots.workers, "GPU" if slots.gpus else "CPU"
        WAITS.warning("Starting %d %s worker%s.", count, device, "s" * (count > 1))
        check_nodes(str(directory), [run.experiment.config for run in runs.values()])
        check_fit([run.experiment for run in runs.values()], slots)
        # The runs are closed first: if Ray is being killed too, it may take this process along.
        with worker_pool(slots) as pool, _following(runs, pool, console):
            yield pool, slots


@contextmanager
def _following(
    runs: Mapping[str, MirroredRun], pool: WorkerPool, console: Console
) -> Iterator[None]:
    over, warned, said = threading.Event(), set[str](), [""]
    latest: dict[str, Progress] = {}

    def row(name: str, run: MirroredRun) -> display.Row:
        if name not in latest or latest[name].status not in OVER:
            latest[name] = run.directory.progress()
        return display.Row(name, run.experiment.config.train.steps, latest[name])

    def mirror() -> None:
        for run in list(runs.values()):
            run.sync()
            if (warning := run.tags.get("warning")) and warning not in warned:
                warned.add(warning)
                console.print(warning, style="yellow", soft_wrap=True)

    def relay() -> None:
        for line in ray.get(pool.queue.news.remote()):
            if line != said[0]:
                WAITS.warning(line)
            said[0] = line

    def repeat(work: Callable[[], None]) -> None:
        while not over.wait(POLL_SECONDS):
            try:
                work()
            except Exception:  # Training goes on; the next round does what is missing.
                logging.getLogger(__name__).exception("Could not follow the runs")

    with (display.on_terminal if console.is_terminal else display.plain_lines)(console) as show:

        def draw() -> None:
            show([row(*item) for item in list(runs.items())])

        # Apart, so that a slow MLflow server does not freeze the display.
        threads = [
            threading.Thread(target=repeat, args=(w,), daemon=True) for w in (mirror, draw, relay)
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            over.set()
            for thread in threads:
                thread.join()
            draw()
            for run in runs.values():
                run.close()
            mirror()
