"""Running a campaign's jobs on Ray Tune."""

import os
import tempfile
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.search import Searcher

from raysegda.errors import TrainingError
from raysegda.runtime.pool import WorkerPool
from raysegda.storage.files import write_text
from raysegda.sweep.asha import RecordedAsha
from raysegda.sweep.campaign import Campaign
from raysegda.sweep.job import Job

# Tune refuses 0. Trials only direct the crews, and do so from the driver's node.
SLIVER = 0.001
ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Trials that ASHA never judges report nothing.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    # A sweep resumes from its own files, so Tune's are scratch.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
}


class _Queue(Searcher):
    """Hands Tune the campaign's next job when a crew is free, and no sooner."""

    def __init__(self, campaign: Campaign, crews: WorkerPool, at_once: int, last: bool) -> None:
        super().__init__("score", "max")
        self.campaign, self.crews, self.at_once, self.last = campaign, crews, at_once, last
        self.running: dict[str, Job] = {}

    def suggest(self, trial_id: str) -> Any:
        if len(self.running) >= self.at_once:
            return None
        if job := self.campaign.next_job(self.running.values()):
            self.running[trial_id] = job
            return {"job": job}
        if self.campaign.has_more():
            return None
        self._release()
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        job = self.running.pop(trial_id)
        for member in job.open_members():
            if not member.run.error.exists():
                with suppress(OSError):
                    write_text(member.run.error, "Its Tune trial broke off. See ray.log.")
        self.campaign.conclude([job])
        self._release()

    def _release(self) -> None:
        if self.last and not self.campaign.has_more():
            self.crews.need(len(self.running))

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        """The campaign's own files are the state."""


def run_jobs(campaign: Campaign, crews: WorkerPool, at_once: int, last: bool) -> None:
    """Until the campaign has none left. A job that fails leaves error.txt, and the others go on."""
    here = f"node:{ray.util.get_node_ip_address()}"
    has_cpu = any(
        here in node["Resources"] and node["Resources"].get("CPU") for node in ray.nodes()
    )
    resources = tune.PlacementGroupFactory([dict.fromkeys([here, "CPU"][: 1 + has_cpu], SLIVER)])
    with (
        tempfile.TemporaryDirectory(prefix="raysegda-", ignore_cleanup_errors=True) as scratch,
        patch.dict(os.environ, ENVIRONMENT),
    ):
        tune.Tuner(
            tune.with_resources(tune.with_parameters(_trial, crews=crews), resources),
            tune_config=tune.TuneConfig(
                search_alg=_Queue(campaign, crews, at_once, last),
                scheduler=RecordedAsha(campaign.sweep.options.asha, campaign.jobs),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()


def _trial(config: dict[str, Job], crews: WorkerPool) -> None:
    with suppress(TrainingError):
        config["job"].carry_out(
            crews.train, lambda rung, score: tune.report({"rung": rung, "score": score})
        )
