"""Real Ray Train and Ray Data."""

import json
import signal
import time
from functools import partial

import numpy as np
import pytest
import ray
import torch
from helpers import EVERYTHING, as_arguments, claimed, command, experiment, history, train_here
from mlflow import MlflowClient

from raysegda import api
from raysegda.data.plan import SamplePlan
from raysegda.runs.directory import RunDirectory
from raysegda.runtime import stream as streams
from raysegda.runtime.capacity import Slots
from raysegda.runtime.cluster import ray_session
from raysegda.runtime.internals import torch_config, torch_trainer
from raysegda.runtime.pool import worker_pool
from raysegda.runtime.work_queue import TrainingTask
from raysegda.train.loop import Loop, read_in_process

pytestmark = pytest.mark.ray


@pytest.fixture(scope="class")
def cluster():
    with ray_session():
        yield


@pytest.mark.usefixtures("cluster")
class TestOnOneCluster:
    def test_stream_follows_the_plan_from_any_step_in_bounded_memory(self, tiny, monkeypatch):
        monkeypatch.setattr(streams, "BLOCK_STEPS", 16)
        monkeypatch.setattr(streams, "WINDOW_BLOCKS", 2)
        config = experiment("prn", tiny | {"data.crop": 128}).config
        steps = range(32_500, 32_900)
        expected = read_in_process(SamplePlan(config), steps, [1])
        for batch, plain in zip(
            streams.stream(SamplePlan(config), steps, [1], 2), expected, strict=True
        ):
            assert batch.keys() == plain.keys()
            assert all(np.array_equal(batch[key], plain[key]) for key in plain)
        time.sleep(1)  # Ray's account of its store lags.
        store = [
            r()["object_store_memory"] for r in (ray.cluster_resources, ray.available_resources)
        ]
        window_bytes = 2 * 16 * sum(array.nbytes for array in plain.values())
        assert store[0] - store[1] <= 2 * window_bytes

    def test_two_workers_end_with_identical_students_and_teachers(self, tiny, tmp_path):
        presets, settings = EVERYTHING
        settings = tiny | settings | {"train.steps": 12, "train.log_every": 1}
        run = claimed(tmp_path / "two", presets, settings | {"train.workers": 2})

        def work():
            torch.set_num_threads(1)
            loop = Loop(run, torch.device("cpu"), partial(streams.stream, readers=1))
            loop.train()
            rank = ray.train.get_context().get_world_rank()
            torch.save(loop.learner.state_dict(), tmp_path / f"rank{rank}.pt")

        torch_trainer(
            lambda error: False,
            work,
            torch_config=torch_config(2),
            scaling_config=ray.train.ScalingConfig(
                num_workers=2, resources_per_worker={"CPU": 0.5}
            ),
            run_config=ray.train.RunConfig(storage_path=str(tmp_path / "ray")),
        ).fit()
        first, second = (torch.load(tmp_path / f"rank{r}.pt", weights_only=True) for r in (0, 1))
        # Five images on two workers: each counts once.
        assert run.result().iou == api.evaluate(run.path, tiny["data.val"]).iou
        assert first["parts.tcr.donors"].any()
        assert any("dtu/interval" in record.metrics for record in run.records())
        torch.testing.assert_close(first, second, rtol=0, atol=0)

        # One worker with both groups takes the same steps, up to rounding.
        alone = train_here(tmp_path / "one", presets, settings | {"train.groups": 2})
        for (_, single), (_, shared) in zip(history(alone)[:3], history(run), strict=False):
            assert single == pytest.approx(shared, rel=1e-2, abs=1e-3)

    def test_pool_follows_cancels_and_leaves_nothing_reserved(self, tiny, tmp_path):
        settings = tiny | {"train.steps": 8, "train.evaluate_every": 2}
        whole, cut = (claimed(tmp_path / name, "source-only", settings) for name in ("a", "b"))
        # Only one of the two groups finds room.
        cpus = ray.cluster_resources()["CPU"]
        with worker_pool(Slots(trials=2, workers=1, threads=1, gpus=0, cpus=0.9 * cpus)) as pool:
            assert list(pool.follow(TrainingTask(whole))) == [2, 4, 6]
            for step in pool.follow(TrainingTask(cut)):
                assert max(cut.curve()) == step
                if step == 4:
                    pool.cancel(cut)
            assert (list(cut.curve()), cut.result()) == ([2, 4], None)
            pool.train(TrainingTask(cut))
        assert cut.result() == whole.result()
        assert {group["state"] for group in ray.util.placement_group_table().values()} == {
            "REMOVED"
        }


@pytest.mark.slow
def test_interrupted_two_worker_run_resumes_and_then_returns_at_once(tiny, tmp_path):
    settings = tiny | {"train.steps": 150, "train.checkpoint_every": 10, "train.log_every": 10}
    arguments = ["train", "dacs", "laptop", *as_arguments(settings), "--out", "run"]

    def interrupt(process):
        if RunDirectory(tmp_path / "run").saved_step():
            process.send_signal(signal.SIGINT)
            return True
        return False

    broken = command([*arguments, "train.workers=2"], tmp_path, interrupt)
    assert (broken.code, broken.survivors, broken.outside) == (130, [], ""), broken.stderr
    assert broken.listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    client = MlflowClient(f"sqlite:///{tmp_path}/home/mlflow.db")
    run_id = json.loads((tmp_path / "run/run.json").read_text())["mlflow_run_id"]
    assert client.get_run(run_id).info.status == "KILLED"

    # As on a Mac, or with the wrong torch: Ray counts a GPU that torch cannot use.
    unusable = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "99"}
    resumed = command(arguments, tmp_path, variables=unusable)
    assert resumed.code == 0, resumed.stderr
    assert "Leaving this machine's GPU unused" in resumed.stderr
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert set(result) == {"steps", "miou", "iou", "weights_sha256", "mlflow_run_id"}
    assert (result["steps"], result["mlflow_run_id"]) == (150, run_id)
    assert client.get_run(run_id).info.status == "FINISHED"
    assert client.get_run(run_id).data.params["train.groups"] == "2"
    history = client.get_metric_history(run_id, "loss/source")
    assert [point.step for point in history] == list(range(10, 151, 10))

    again = command([*arguments, "--register", "m"], tmp_path)
    assert (again.code, again.listening, again.stderr) == (0, set(), "")
    assert client.get_model_version_by_alias("m", "champion").run_id == run_id
