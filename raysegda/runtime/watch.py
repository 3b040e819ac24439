"""While Ray trains, the driver copies the runs' files to MLflow and to the display."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from raysegda.files import write_text
from raysegda.runtime.cluster import ray_session
from raysegda.runtime.display import Row, progress_display
from raysegda.runtime.output import output_to
from raysegda.tracking.runs import MirroredRun

POLL_SECONDS = 1.0
LOG_FILE = "ray.log"


@contextmanager
def watched_ray(runs: Mapping[str, MirroredRun], directory: Path) -> Iterator[None]:
    """A Ray session in which `runs`, by display name, are followed and finally closed."""
    with output_to(directory / LOG_FILE) as console, progress_display(console) as show:

        def refresh() -> None:
            for run in runs.values():
                try:
                    run.sync()
                except Exception:  # Training goes on; the next round sends what is missing.
                    logging.getLogger(__name__).exception("Could not update MLflow")
                if (warning := run.tags.get("warning")) and warning not in warned:
                    warned.add(warning)
                    console.print(warning, style="yellow", soft_wrap=True)
            show(
                [
                    Row(name, run.experiment.config.train.steps, run.directory.standing())
                    for name, run in runs.items()
                ]
            )

        def follow() -> None:
            while not over.wait(POLL_SECONDS):
                refresh()

        over, warned = threading.Event(), set[str]()
        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            with ray_session():
                yield
        except Exception as error:
            for run in runs.values():
                if run.directory.standing().status in ("pending", "unfinished"):
                    write_text(run.directory.error, str(error))
            raise
        finally:
            over.set()
            follower.join()
            refresh()
            for run in runs.values():
                run.close()
