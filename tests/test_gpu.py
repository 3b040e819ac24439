"""These skip without a GPU. They need neither Ray nor MLflow."""

import numpy as np
import pytest
import torch
from helpers import EVERYTHING, claimed, experiment, failing_at, learner_and_plan, take_steps

from raysegda import api
from raysegda.data.plan import SamplePlan
from raysegda.train.learner import Learner
from raysegda.train.loop import Loop
from raysegda.train.transfer import overlapped

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")


def on_gpu(presets, settings):
    resolved = experiment(presets, settings)
    return Learner(resolved.config, resolved.classes, GPU), SamplePlan(resolved.config)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("compiled", [False, True, "graphs"])
def test_losses_follow_the_cpus(precision, compiled, tiny):
    settings = tiny | {"model.head": "daformer"}
    expected = take_steps(*learner_and_plan("prn", settings), 4)[-1]
    settings |= {"train.precision": precision, "train.compile": compiled}
    values = take_steps(*on_gpu("prn", settings), 4)[-1]
    # Dropout draws differ between devices.
    for name in ("loss/source", "loss/prn_source_ce"):
        assert float(values[name]) == pytest.approx(float(expected[name]), rel=0.1)


@pytest.mark.parametrize("presets", ["prn mic", "prn hrda"])
def test_step_never_waits_for_the_gpu(presets, tiny):
    learner, plan = on_gpu(presets, tiny | {"train.precision": "auto"})
    take_steps(learner, plan, 2)
    (batch,) = overlapped([plan.batch(2, [0])], GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = learner.step(2, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert values["loss/target"].isfinite()


def test_overlapped_batches_arrive_whole_and_in_order(tiny):
    plan = SamplePlan(experiment("prn", tiny).config)
    batches = [plan.batch(step, [0]) for step in range(5)]
    for batch, moved in zip(batches, overlapped(batches, GPU), strict=True):
        assert np.array_equal(moved["source"].cpu(), batch["source"])


def test_everything_together_resumes_and_evaluates(tiny, tmp_path):
    presets, settings = EVERYTHING
    settings = tiny | settings | {"train.steps": 14, "train.checkpoint_every": 5}
    run = claimed(tmp_path, presets, settings | {"train.precision": "auto"})
    with pytest.raises(KeyboardInterrupt):
        Loop(run, GPU, failing_at(8)).train()
    Loop(run, GPU).train()
    assert api.evaluate(run.path, tiny["data.val"]).miou == pytest.approx(
        run.result().miou, abs=0.01
    )
