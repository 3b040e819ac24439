"""The step and the loop, without Ray."""

import shutil

import numpy as np
import pytest
import torch
from helpers import CPU, claimed, experiment, failing_at, history, learner_and_plan, train_here
from sklearn.metrics import jaccard_score

from raysegda import api
from raysegda.config.loading import load_config
from raysegda.data.dataset import Dataset
from raysegda.data.metrics import confusion_matrix, scores_from
from raysegda.errors import InputError, TrainingError
from raysegda.models import weights
from raysegda.models.losses import Criterion
from raysegda.runs.resolve import resolve
from raysegda.train.learner import Learner
from raysegda.train.loop import Loop


def moved(module):
    return {name for name, p in module.named_parameters() if p.grad is not None and p.grad.any()}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("keep_prn_losses", [True, False])
def test_student_and_prn_losses_reach_only_their_own_network(
    tiny, monkeypatch, keep_prn_losses, precision
):
    backward = Learner._backward

    def filtered(self, group, losses):
        kept = {k: v for k, v in losses.items() if k.startswith("prn_") == keep_prn_losses}
        backward(self, group, kept)

    monkeypatch.setattr(Learner, "_backward", filtered)
    learner, plan = learner_and_plan("prn", tiny | {"train.precision": precision})
    learner.step(2, plan.batch(2, [0]))
    prn, student = moved(learner.parts["prn"]), moved(learner.student)
    student |= moved(learner.parts["contrast"])
    if keep_prn_losses:
        assert {"decoder.classifier.weight", "decoder.fusion.project.0.weight"} <= prn
        assert not student
    else:
        assert {"head.classifier.weight", "project.0.weight"} <= student
        assert not prn
    assert not moved(learner.parts["teacher"])


@pytest.fixture(scope="module")
def plain_run(tiny, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("plain"), "prn", tiny)


def test_target_labels_change_no_weight(tiny, scenes, plain_run, tmp_path):
    labelled = {"data.target": str(scenes / "shards/night"), "data.val": None}
    result = train_here(tmp_path, "prn", tiny | labelled).result()
    assert result.weights_sha256 == plain_run.result().weights_sha256
    assert result.miou is None


def test_evaluating_changes_no_weight(tiny, plain_run, tmp_path):
    run = train_here(tmp_path, "prn", tiny | {"train.evaluate_every": 1})
    assert list(run.curve()) == [1, 2, 3, 4]
    assert run.result() == plain_run.result()


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"contrast.weight": 1},
        {"contrast.refined": False},
        {"contrast.temperature": 0.5},
        {"contrast.samples": 32},
        {"prn.source_weight": 0.1},
        {"prn.target_weight": 0},
        {"prn.threshold": 0},
        {"prn.noise_mask": False},
        {"prn.band": 0.01},
        {"fourier.band": 0.1},
        {"mix.classmix": False},
        {"mix.jitter": 0},
        {"mix.blur": 1},
        {"teacher.momentum": 0.1},
        {"rare_class.uniform_share": 1},
        {"data.max_class_share": 0.3},
        {"optim.weight_decay": 1},
        {"optim.head_lr_factor": 1},
        {"model.head": "daformer"},
        {"train.groups": 2},
    ],
    ids=str,
)
def test_each_setting_changes_the_weights(tiny, plain_run, tmp_path, change):
    run = train_here(tmp_path, "prn", tiny | change | {"data.val": None})
    assert run.result().weights_sha256 != plain_run.result().weights_sha256


def test_turning_a_part_on_changes_no_other_draw(tiny):
    groups = []
    for settings in ({}, {"contrast.weight": 0.1, "prn.enabled": True}):
        learner, plan = learner_and_plan("dacs", tiny | settings)
        losses = learner.step(0, plan.batch(0, [0]))
        groups.append((losses["loss/source"], losses["loss/target"], learner.last_group.pasted))
    torch.testing.assert_close(*groups, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resumed_run_equals_an_undisturbed_one(tiny, tmp_path, precision):
    settings = tiny | {"train.checkpoint_every": 2, "train.log_every": 1}
    settings |= {"train.precision": precision, "train.steps": 5}
    whole, run = train_here(tmp_path / "a", "prn", settings), claimed(tmp_path, "prn", settings)
    with pytest.raises(KeyboardInterrupt):
        Loop(run, CPU, failing_at(3)).train()
    assert run.progress().status == "unfinished"
    Loop(run, CPU).train()
    assert run.result() == whole.result()
    assert history(run) == history(whole)
    saved = [weights.read_tensors(r.checkpoint_at(r.saved_step())) for r in (run, whole)]
    torch.testing.assert_close(*saved, rtol=0, atol=0)


def test_run_killed_after_its_last_checkpoint_still_gets_its_result(plain_run, tiny, tmp_path):
    run = claimed(tmp_path, "prn", tiny)
    shutil.copytree(plain_run.checkpoints, run.checkpoints)
    Loop(run, CPU).train()
    assert run.result() == plain_run.result()


def test_failed_checkpoint_write_leaves_the_previous_one(tiny, tmp_path, monkeypatch):
    save_file = weights.save_file

    def run_out_of_disk(tensors, path, header):
        save_file(tensors, path, header)
        if "0004" in path.name:
            path.write_bytes(path.read_bytes()[:999])
            raise OSError("No space left on device")

    monkeypatch.setattr(weights, "save_file", run_out_of_disk)
    with pytest.raises(OSError, match="No space"):
        train_here(tmp_path, "prn", tiny | {"train.checkpoint_every": 2})
    assert [p.name for p in (tmp_path / "checkpoints").iterdir()] == ["step-000000002.safetensors"]


def test_nan_stops_the_run_names_the_loss_and_keeps_the_checkpoint(tiny, tmp_path, monkeypatch):
    calls, real = [], Criterion.__call__

    def poisoned(*arguments):
        calls.append(None)
        return real(*arguments) * (torch.nan if len(calls) == 6 else 1)

    monkeypatch.setattr(Criterion, "__call__", poisoned)
    with pytest.raises(TrainingError, match="loss/target became nan at step 3"):
        train_here(tmp_path, "dacs", tiny | {"train.checkpoint_every": 2})
    assert [p.stem for p in (tmp_path / "checkpoints").iterdir()] == ["step-000000002"]


def test_all_void_batch_gives_finite_losses_and_weights(tiny):
    learner, plan = learner_and_plan("prn", tiny)
    batch = plan.batch(2, [0])
    batch["source_label"][:], batch["target_region"][:], batch["source"][:] = 255, 0, 0
    values = learner.step(2, batch)
    assert values["loss/source"] == values["loss/target"] == 0
    assert all(value.isfinite().all() for value in [*values.values(), *learner.parameters()])


def test_padding_of_small_target_images_is_not_learned_from(tiny):
    learner, plan = learner_and_plan("prn", tiny | {"data.crop": 160})
    learner.step(2, plan.batch(2, [0]))
    pseudo = learner.last_group.pseudo
    assert (pseudo.labels[:, 96:] == 255).all()
    assert (pseudo.weights[:, :, 128:] == 0).all()
    assert (pseudo.labels[:, :96, :128] != 255).all()


def test_source_only_learns_the_day_scenes(source_run):
    assert source_run.result().miou > 50


@pytest.mark.parametrize("seed", range(3))
def test_iou_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth = rng.choice([0, 1, 2, 255], (3, 20, 30)).astype(np.uint8)
    predicted = rng.choice([0, 1, 3], (3, 20, 30)).astype(np.uint8)
    matrix = sum(confusion_matrix(t, p, 5) for t, p in zip(truth, predicted, strict=True))
    scores = scores_from(matrix, list("abcde"), 3)
    expected = 100 * jaccard_score(truth[truth != 255], predicted[truth != 255], average=None)
    assert list(scores.iou.values()) == pytest.approx([*expected, None])
    assert scores.miou == pytest.approx(expected.mean())


def test_saved_model_scores_what_the_run_reported(plain_run, tiny):
    scores = api.evaluate(plain_run.path, tiny["data.val"])
    assert (scores.miou, scores.iou) == (plain_run.result().miou, plain_run.result().iou)
    assert scores.count == len(Dataset(tiny["data.val"]))


def test_masks_do_not_depend_on_the_number_of_threads(source_run):
    model, seen = api.load_model(source_run.path), []
    model.network.register_forward_hook(lambda *call: seen.append(call[2].logits))
    image = np.random.default_rng(0).integers(256, size=(288, 384, 3), dtype=np.uint8)
    for threads in (3, 2, 1):
        torch.set_num_threads(threads)
        model.segment(image)
        assert torch.get_num_threads() == threads
    assert torch.equal(seen[1], seen[2])
    # On Intel's processors, further threads may split a sum in another place.
    torch.testing.assert_close(seen[0], seen[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (97, 61)])
def test_model_segments_any_size(plain_run, size):
    mask = api.load_model(plain_run.path).segment(np.zeros((*size, 3), np.uint8))
    assert (mask.shape, mask.dtype) == (size, np.uint8)


def test_other_experiment_is_refused_by_key_but_moved_data_is_not(plain_run, tiny, tmp_path):
    with pytest.raises(InputError, match=r"prn.threshold was 0.968, and is now 0.5\n.*seed was 0"):
        plain_run.check(experiment("prn", tiny | {"seed": 3, "prn.threshold": 0.5}))
    with pytest.raises(InputError, match=r"data\.source was content"):
        plain_run.check(experiment("prn", tiny | {"data.source": tiny["data.val"]}))
    shutil.copytree(tiny["data.source"], tmp_path / "moved")
    elsewhere = {"data.source": str(tmp_path / "moved"), "train.checkpoint_every": 7}
    plain_run.check(experiment("prn", tiny | elsewhere))


def test_saved_config_is_the_same_experiment(plain_run):
    assert resolve(load_config([plain_run.config])) == plain_run.experiment()


def test_someone_elses_files_are_not_overwritten(tiny, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"already holds config\.yaml"):
        claimed(tmp_path, "prn", tiny)
    assert (tmp_path / "config.yaml").read_text() == "mine"
