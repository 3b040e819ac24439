"""Every method on the fake GPU: no tensor is left on the wrong device, and no step waits."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from fake_cuda import GPU, fake_gpu
from helpers import (
    EVERYTHING,
    REPOSITORY,
    claimed,
    experiment,
    failing_at,
    learner_and_plan,
    take_steps,
)

from raysegda import api
from raysegda.config.loading import PRESETS
from raysegda.data.plan import SamplePlan
from raysegda.models.encoders import dinov2
from raysegda.parts.base import Part
from raysegda.train.learner import Learner
from raysegda.train.loop import Loop
from raysegda.train.transfer import overlapped

# The only places where a step may wait for the GPU.
ALLOWED = {
    "parts/dtu.py:DynamicTeacher.after_step": "whether the teacher moves; every third step at most",
    "parts/tcr/__init__.py:Tcr._chances": "the host cuts out objects of the classes that are rare",
}
NOT_METHODS = ("laptop", "no-", "unadapted", "hrda", "gta-", "synthia-", "cityscapes-")
METHODS = sorted(p.stem for p in PRESETS.glob("*.yaml") if not p.stem.startswith(NOT_METHODS))
SMALL_VIT = {"model.encoder": "dinov2_small", "model.pretrained": False}
MODELS = {
    "mit": {"model.encoder": "mit_b0", "model.pretrained": False, "model.head": "daformer"},
    "deeplab": {"model.head": "deeplabv2", "model.align_corners": True},
    "dinov2": SMALL_VIT | {"model.head": "mlp", "train.recompute": True},
    "adapters": SMALL_VIT | {"model.head": "detail", "model.tune": "adapters"},
    "late": SMALL_VIT | {"model.head": "detail", "model.tune": "late", "model.detail_stride": 1},
}
QUICK = {"train.precision": "auto", "train.steps": 20, "teacher.start": 0, "optim.warmup": 0.05}


def start_process():
    torch.set_num_threads(1)
    # A DINOv2 in all but size.
    create = dinov2.timm.create_model
    small = {"depth": 4, "embed_dim": 48, "num_heads": 2}
    dinov2.timm.create_model = lambda name, **given: create(
        name, **given | (small if "dinov2" in name else {})
    )


@pytest.fixture(scope="module")
def apart(private_cache):
    """Runs a function in the process that has the fake GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_process) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def on_gpu(presets, settings):
    resolved = experiment(presets, settings)
    return Learner(resolved.config, resolved.classes, GPU), SamplePlan(resolved.config)


def waits_in_steps(presets, settings, steps=2):
    """The second step is past the warm-up. Deterministic, so that such runs are covered too."""
    with fake_gpu() as gpu:
        learner, plan = on_gpu(presets, settings | QUICK | {"train.deterministic": True})
        learner.begin_phase(0)
        gpu.waits.clear()
        for step, batch in enumerate(overlapped((plan.batch(s, [0]) for s in range(steps)), GPU)):
            values = learner.step(step, batch)
        waits = dict(gpu.waits)
        assert all(value.is_cuda and value.isfinite().all() for value in values.values())
        return waits


@pytest.fixture(scope="module")
def from_frozen(frozen, tmp_path_factory):
    file = tmp_path_factory.mktemp("frozen") / "model.safetensors"
    learner_and_plan("source-only", frozen)[0].model().save(file)
    return frozen | {"model.init": str(file)}


@pytest.mark.parametrize("encoder", ["learning", "frozen"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_steps_without_waiting(method, encoder, apart, request):
    source_free = method in ("dtst", "source-free")
    fixtures = ("from_source", "from_frozen") if source_free else ("tiny", "frozen")
    settings = request.getfixturevalue(fixtures[encoder == "frozen"])
    settings = settings | ({"model.head": "detail"} if encoder == "frozen" else {})
    settings |= {"model.pretrained": False, "train.groups": 1} if method == "vfm" else {}
    if method == "distill":
        settings |= {"teacher.model": request.getfixturevalue("from_frozen")["model.init"]}
        settings |= {"source.scale": 1} if encoder == "frozen" else {}
    assert apart(waits_in_steps, method, settings).keys() <= ALLOWED.keys()


@pytest.mark.parametrize("model", MODELS)
def test_every_encoder_and_head_steps_without_waiting(model, apart, tiny):
    settings = tiny | MODELS[model] | {"feature_distance.weight": 0}
    assert apart(waits_in_steps, "prn", settings, 1) == {}


def test_labelled_target_and_several_sources_step_without_waiting(apart, frozen, scenes):
    labelled = {"data.labelled": str(scenes / "shards/night"), "data.val": None}
    sources = {"data.source": [frozen["data.source"], frozen["data.val"]]}
    assert apart(waits_in_steps, "prn", frozen | labelled | sources) == {}


def test_the_allowed_waits_are_all_needed_and_happen_once(apart, frozen):
    settings = frozen | {"teacher.update": "dtu", "tcr.keep": 0.5}
    assert apart(waits_in_steps, "self-training", settings, 9) == dict(
        zip(ALLOWED, (1, 9), strict=True)
    )


class Planted(Part):
    class Options(Part.Options):
        fault: str

    def label(self, group):
        maps = group.confidence
        {
            "mix": lambda: maps + torch.ones(maps.shape),
            "read": lambda: float(maps.mean()),
            "copy": lambda: torch.ones(3).to(GPU),
            "pageable": lambda: torch.ones(3).to(GPU, non_blocking=True),
            "literal": lambda: torch.tensor([1], device=GPU),
            "item": lambda: maps.clone().__setitem__((0, 0, 0), torch.zeros(())),
            "mask": lambda: maps[maps > 0.5],
            "index": lambda: maps[torch.tensor([0])],
            "unrepeatable": lambda: torch.ops.aten._adaptive_avg_pool2d_backward(maps, maps),
        }[self.options.fault]()
        return {}


@pytest.mark.parametrize("fault", ["read", "copy", "pageable", "literal", "item", "mask", "index"])
def test_a_planted_wait_is_found(fault, apart, frozen):
    parts = [{"class": f"{__name__}:Planted", "fault": fault}]
    waits = apart(waits_in_steps, "self-training", frozen | {"parts": parts}, 1)
    assert waits == {"train/learner.py:Learner._learn_from": 1}


@pytest.mark.parametrize(("fault", "message"), [("mix", "same device"), ("unrepeatable", "determ")])
def test_what_a_gpu_refuses_is_refused(fault, message, apart, frozen):
    parts = [{"class": f"{__name__}:Planted", "fault": fault}]
    with pytest.raises(RuntimeError, match=message):
        apart(waits_in_steps, "self-training", frozen | {"parts": parts}, 1)


def resume_and_score(folder, presets, settings, bf16):
    with fake_gpu(bf16):
        run = claimed(folder, presets, settings)
        with pytest.raises(KeyboardInterrupt):
            Loop(run, GPU, failing_at(2)).train()
        Loop(run, GPU).train()
        assert api.load_model(run.path).network.mean.is_cuda
        return run.result().miou, api.evaluate(run.path, settings["data.val"]).miou


@pytest.mark.parametrize("card", [pytest.param("recent", marks=pytest.mark.slow), "old"])
def test_everything_together_resumes_and_evaluates(card, apart, tiny, frozen, tmp_path):
    presets, settings = EVERYTHING
    presets, base = (presets, tiny) if card == "recent" else ("prn mic", frozen)
    settings = base | settings | QUICK | {"train.steps": 3, "train.checkpoint_every": 2}
    settings |= {"data.target_images": 2, "data.source_images": 2}
    trained, scored = apart(resume_and_score, tmp_path, presets, settings, card == "recent")
    assert trained == pytest.approx(scored, abs=0.01)


def rounded_convolutions(settings):
    with fake_gpu() as gpu:
        learner, plan = on_gpu("self-training", settings)
        take_steps(learner, plan, 1)
        learner.model().segment(plan.target_frame(0))
        ours = gpu.rounded_convolutions
        learner.student(torch.zeros(2, 3, 64, 64, device=GPU))
        return ours, gpu.rounded_convolutions


def test_fp32_is_not_tf32_and_the_callers_setting_is_kept(apart, tiny):
    ours, callers = apart(rounded_convolutions, tiny)
    assert ours == 0 < callers


def saved_by_head(settings):
    sizes = {torch.float32: 0, torch.bfloat16: 0}

    def count(tensor):
        sizes[tensor.dtype] += tensor.nbytes
        return tensor

    with fake_gpu():
        learner, _ = on_gpu("source-only", settings | QUICK)
        images = torch.rand(2, 3, 128, 128, device=GPU)
        with learner.context.autocast():
            features = learner.student.encoder(images)
            with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                learner.student.head(features, images)
    return sizes[torch.float32] / sum(sizes.values())


@pytest.mark.parametrize("head", ["mlp", "daformer"])
def test_resized_maps_stay_in_low_precision(head, apart, tiny):
    assert apart(saved_by_head, tiny | {"model.head": head}) < 0.1


@pytest.mark.slow
def test_the_gpu_tests_pass_on_it_without_ray_and_mlflow():
    script = (
        "import sys; sys.modules.update(ray=None, mlflow=None); import fake_cuda, pytest; "
        "fake_cuda.for_good(); "
        "sys.exit(pytest.main(['-q', 'tests/test_gpu.py', '-k', "
        "'not (compiled or graphs or shares)']))"
    )
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY / "tests")}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=REPOSITORY,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
