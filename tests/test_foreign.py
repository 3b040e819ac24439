"""Other libraries' models. The oracle is each library's own loading and forward pass."""

import json
import pickle
import shutil

import foreign_networks
import huggingface_hub.constants
import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
import transformers as hf
from helpers import CPU, REPOSITORY, claimed, command, experiment, failing_at, train_here
from safetensors.torch import load_file

from raysegda import api
from raysegda.api.foreign import save_pretrained
from raysegda.data.scenes import CLASSES
from raysegda.errors import InputError
from raysegda.runs.preflight import check_inputs
from raysegda.tracking.home import local_model
from raysegda.train.loop import Loop

MEAN, STD = [0.3, 0.4, 0.5], [0.2, 0.3, 0.25]
CARD = {"classes": list(CLASSES), "mean": MEAN, "std": STD}
LABELS = {"id2label": dict(enumerate(CLASSES))}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
FRAME = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)


def card(file, **content):
    file.write_text(json.dumps(content))
    return file


def stirred(network):
    """Fresh networks have logits near 0, and BatchNorm layers that do nothing."""
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor += 0.05 * (torch.rand_like if "running_var" in name else torch.randn_like)(
                tensor
            )
    return network.eval()


def normalised(frame=FRAME):
    return torch.tensor((frame / 255 - MEAN) / STD).float().permute(2, 0, 1)[None].contiguous()


@torch.no_grad()
def in_its_library(kind, folder):
    if kind == "unet":
        return smp.from_pretrained(str(folder)).eval()(normalised())
    if kind == "factory":
        network = foreign_networks.build().eval()
        network.load_state_dict(load_file(folder / "model.safetensors"))
        return network(normalised())["out"]
    processor = hf.AutoImageProcessor.from_pretrained(folder)
    network = hf.AutoModelForSemanticSegmentation.from_pretrained(folder)
    return network(**processor(FRAME, return_tensors="pt", do_resize=False)).logits


def ours(model, frame=FRAME):
    loaded = api.load_model(model)
    loaded.precision = "fp32"
    return loaded.logits(frame)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder for each kind, and the logits that its network gives."""
    root, logits = tmp_path_factory.mktemp("foreign"), {}
    torch.manual_seed(0)
    backbone = hf.ConvNextConfig(**STAGES, out_indices=[1, 2, 3, 4])
    widths = {"hidden_size": 8, "auxiliary_channels": 8}
    configs = {
        "segformer": hf.SegformerConfig(
            **STAGES, **LABELS, num_attention_heads=[1] * 4, decoder_hidden_size=8
        ),
        "upernet": hf.UperNetConfig(backbone_config=backbone, **LABELS, **widths),
    }
    for kind, config in configs.items():
        network = stirred(hf.AutoModelForSemanticSegmentation.from_config(config))
        network.save_pretrained(root / kind, max_shard_size="40KB" if kind == "upernet" else "1GB")
        size = {"height": 64, "width": 64}
        processor = hf.SegformerImageProcessor(image_mean=MEAN, image_std=STD, size=size)
        processor.save_pretrained(root / kind)
        logits[kind] = in_its_library(kind, root / kind)
    unet = smp.Unet(
        "tu-test_resnet", encoder_weights=None, decoder_channels=[8] * 5, classes=len(CLASSES)
    )
    stirred(unet).save_pretrained(root / "unet")
    card(root / "unet/raysegda.yaml", **CARD)
    logits["unet"] = in_its_library("unet", root / "unet")
    (root / "factory").mkdir()
    network = stirred(foreign_networks.build())
    state = {f"net.{key}": value for key, value in network.state_dict().items()}
    torch.save({"state_dict": state | {"loss.weight": torch.ones(3)}}, root / "factory/best.ckpt")
    own = {"factory": "foreign_networks:build", "weights": "best.ckpt"}
    card(root / "factory/raysegda.yaml", **CARD, **own)
    logits["factory"] = network(normalised())["out"].detach()
    return root, logits


@pytest.fixture(scope="module")
def adapting(saved, tiny):
    """The settings that adapt one of them."""
    common = {k: v for k, v in tiny.items() if not k.startswith("model.")}
    common |= {"data.val": None, "data.target_images": 2, "data.batch": 2, "optim.lr": 1e-3}
    return lambda kind: common | {"model.init": str(local_model(str(saved[0] / kind)))}


KINDS = ["segformer", "upernet", "unet", "factory"]


@pytest.mark.parametrize("kind", KINDS)
def test_logits_are_the_librarys_own_and_any_size_is_segmented(kind, saved):
    root, logits = saved
    assert logits[kind].std() > 0.01
    torch.testing.assert_close(ours(root / kind), logits[kind], atol=1e-4, rtol=0)
    model = api.load_model(root / kind)
    assert model.classes == list(CLASSES)
    assert model.segment(FRAME[:37, :91]).shape == (37, 91)


@pytest.mark.parametrize("kind", KINDS)
def test_adapted_weights_load_in_their_library(kind, saved, adapting, tmp_path):
    settings = adapting(kind) | {"train.steps": 2, "teacher.is_result": False, "tcr.keep": 0}
    run = train_here(tmp_path / "run", "dtst", settings)
    adapted = ours(run.path)
    assert (adapted - saved[1][kind]).abs().max() > 1e-3
    save_pretrained(run.path, tmp_path / "back")
    torch.testing.assert_close(in_its_library(kind, tmp_path / "back"), adapted, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours(tmp_path / "back"), adapted, atol=0, rtol=0)
    if kind == "upernet":
        before, after = (
            hf.UperNetForSemanticSegmentation.from_pretrained(folder).auxiliary_head.state_dict()
            for folder in (saved[0] / kind, tmp_path / "back")
        )
        torch.testing.assert_close(after, before, atol=0, rtol=0)


@pytest.mark.parametrize(("kind", "tune"), [("segformer", "adapters"), ("unet", "late")])
def test_parts_use_its_features_and_a_resumed_run_is_the_same(kind, tune, adapting, tmp_path):
    settings = adapting(kind) | {"train.steps": 2, "train.checkpoint_every": 1, "model.tune": tune}
    settings |= {"data.source_images": 2, "train.recompute": True}
    whole = train_here(tmp_path / "whole", "prn", settings | {"model.head": "own"})
    losses = whole.records()[-1].metrics
    assert {"loss/prn_source_ce", "loss/contrast_source", "loss/feature_distance"} <= losses.keys()
    run = claimed(tmp_path / "broken", "prn", settings | {"model.head": "own"})
    with pytest.raises(KeyboardInterrupt):
        Loop(run, CPU, failing_at(1)).train()
    Loop(run, CPU).train()
    assert run.result() == whole.result()


def test_parts_that_need_features_say_so_before_the_first_step(adapting):
    with pytest.raises(InputError, match=r"only its logits(.|\n)*prn.enabled\n.*contrast.weight"):
        check_inputs([experiment("prn", adapting("factory"))])
    with pytest.raises(InputError, match=r"model\.head is mlp"):
        check_inputs([experiment("dtst", adapting("unet") | {"model.head": "mlp"})])
    check_inputs([experiment("self-training", adapting("factory"))])


def test_one_grey_channel_in_and_one_probability_out(tmp_path):
    network = stirred(foreign_networks.GreyBinary())
    torch.save(network.state_dict(), tmp_path / "w.pt")
    content = {"factory": "foreign_networks:GreyBinary", "weights": "w.pt"}
    content |= {"classes": ["background", "cell"], "mean": [0.5], "std": [0.25]}
    with pytest.raises(InputError, match="output: probabilities"):
        api.load_model(card(tmp_path / "m.yaml", **content))
    file = card(tmp_path / "m.yaml", **content, output="probabilities")
    expected = network((torch.tensor(FRAME[None, None, ..., 0]) / 255 - 0.5) / 0.25)
    save_pretrained(file, tmp_path / "back")
    for model in (file, tmp_path / "back"):
        torch.testing.assert_close(ours(model, FRAME[..., [0] * 3]).softmax(1)[:, 1:], expected)


def test_a_network_of_one_size_slides_over_the_image(adapting, tmp_path):
    network = stirred(foreign_networks.OneSize())
    torch.save(network.state_dict(), tmp_path / "w.pt")
    content = CARD | {"factory": "foreign_networks:OneSize", "weights": "w.pt", "bgr": True}
    with pytest.raises(InputError, match=r"only 64×48.*window"):
        api.load_model(card(tmp_path / "m.yaml", **content))
    file = card(tmp_path / "m.yaml", **content, window=[64, 48])
    corner = network(normalised(FRAME[:48, :64]).flip(1))["out"][..., :16, :32]
    torch.testing.assert_close(ours(file)[..., :16, :32], corner)
    settings = adapting("factory") | {"model.init": str(local_model(str(file))), "train.steps": 1}
    with pytest.raises(InputError, match=r"data.crop=\[64,48\]"):
        check_inputs([experiment("source-free", settings | {"data.crop": 64})])
    run = train_here(tmp_path / "run", "source-free", settings | {"data.crop": "auto"})
    assert api.load_model(run.path).window == (64, 48)


def test_an_smp_model_with_an_activation_and_its_own_transform(tmp_path):
    options = {"decoder_channels": [8] * 5, "classes": 1, "activation": "sigmoid"}
    network = smp.Unet("tu-test_resnet", encoder_weights=None, aux_params={"classes": 2}, **options)
    stirred(network).save_pretrained(tmp_path / "m")
    with pytest.raises(InputError, match=r"classes, mean, std. Add this to .*m/raysegda.yaml"):
        api.load_model(tmp_path / "m")
    (tmp_path / "m/classes.txt").write_text("background\ncrack\n")
    steps = [
        {"__class_fullname__": "Resize", "width": 96, "height": 64},
        {"__class_fullname__": "Normalize", "max_pixel_value": 1.0}
        | {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]},
    ]
    card(tmp_path / "m/albumentations_config_eval.json", transform={"transforms": steps})
    expected = network(normalised())[0]
    torch.testing.assert_close(ours(tmp_path / "m").softmax(1)[:, 1:], expected)
    assert api.load_model(tmp_path / "m").frame_size == (96, 64)
    save_pretrained(tmp_path / "m", tmp_path / "back")
    again = smp.from_pretrained(str(tmp_path / "back")).eval()(normalised())[0]
    torch.testing.assert_close(again, expected)


def test_a_hub_name_is_read_from_the_hubs_cache(saved, tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--streets"
    shutil.copytree(saved[0] / "segformer", repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    torch.testing.assert_close(ours("someone/streets"), saved[1]["segformer"], atol=1e-4, rtol=0)
    renamed = card(tmp_path / "m.yaml", model="someone/streets", classes=list(CLASSES)[::-1])
    assert api.load_model(renamed).classes == list(CLASSES)[::-1]
    with pytest.raises(InputError, match=r"no model at someone/else.*Hub"):
        api.load_model("someone/else")
    with pytest.raises(InputError, match=r"no model at \S*tests/else\. Give"):
        api.load_model("tests/else")


def edited(**changes):
    def edit(folder):
        card(folder / "config.json", **json.loads((folder / "config.json").read_text()) | changes)

    return edit


def pickled(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(foreign_networks.Net()))


def carded(**content):
    return lambda folder: card(folder / "raysegda.yaml", **content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edited(model_type="mine", auto_map={"AutoModel": "code.Mine"}), "no code that comes with"),
        (edited(id2label={str(i): f"LABEL_{i}" for i in range(3)}), "does not state its classes"),
        (edited(decoder_hidden_size=16), "other shapes"),
        (edited(depths="deep"), "cannot be built"),
        (pickled, "objects other than tensors"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "state its mean, std"),
        (lambda folder: (folder / "config.json").write_text("[]"), "JSON object"),
        (carded(classes=["a", "b"]), f"outputs for {len(CLASSES)} classes, not 2"),
        (carded(classes=["a"] * len(CLASSES)), "a name of its own"),
        (carded(clases=["a"]), "Did you mean classes"),
        (carded(mean=[0.5] * 4, std=[1] * 4), "three values"),
        (carded(factory="foreign_networks:build"), "goes with `weights`"),
        (carded(**CARD, factory="nowhere:build", weights="model.safetensors"), "PYTHONPATH"),
        (
            carded(**CARD, factory="foreign_networks:undeclared", weights="model.safetensors"),
            "declared to return",
        ),
        (carded(**CARD, factory="foreign_networks:Net", weights="model.safetensors"), "not fit"),
    ],
)
def test_what_cannot_be_used_is_refused(damage, message, saved, tmp_path):
    damage(shutil.copytree(saved[0] / "segformer", tmp_path / "m"))
    with pytest.raises(InputError, match=message):
        api.load_model(tmp_path / "m")


def test_a_kernel_on_the_hub_is_not_loaded_and_an_edit_is_noticed(saved, tmp_path):
    folder = shutil.copytree(saved[0] / "segformer", tmp_path / "m")
    edited(attn_implementation="someone/kernel")(folder)
    torch.testing.assert_close(ours(folder), saved[1]["segformer"], atol=1e-4, rtol=0)
    edited(hidden_act="relu")(folder)
    assert not torch.allclose(ours(folder), saved[1]["segformer"], atol=1e-4)


def test_writing_back_replaces_no_file_of_the_users(saved, source_run, tmp_path):
    with pytest.raises(InputError, match="would be overwritten"):
        save_pretrained(saved[0] / "unet", saved[0] / "unet")
    with pytest.raises(InputError, match="raysegda's own networks"):
        save_pretrained(source_run.path, tmp_path)


@pytest.mark.ray
@pytest.mark.slow
def test_adapt_sweeps_and_registers_a_transformers_folder(saved, scenes, tmp_path):
    arguments = ["adapt", saved[0] / "segformer", scenes / "night", "train.steps=4"]
    done = command([*arguments, "--out", "out", "--register", "streets"], tmp_path)
    assert done.code == 0, done.stderr
    assert not done.outside
    requirements = next((tmp_path / "home").rglob("requirements.txt")).read_text()
    assert f"transformers=={hf.__version__}" in requirements
    done = command(["save-pretrained", "models:/streets@champion", "--out", "back"], tmp_path)
    assert done.code == 0, done.stderr
    back = in_its_library("segformer", tmp_path / "back")
    torch.testing.assert_close(back, ours(tmp_path / "out"), atol=1e-4, rtol=0)


@pytest.mark.ray
@pytest.mark.slow
def test_a_sweep_takes_each_kind_and_continues_on_another_machine(saved, scenes, tmp_path):
    methods = {"upernet": "dtst", "unet": "dtst", "factory": "source-free"}
    variants = {
        kind: {"base": [method, "laptop"], "settings": {"model.init": str(saved[0] / kind)}}
        for kind, method in methods.items()
    }
    settings = {"data.target": str(scenes / "shards/unlabelled"), "data.crop": 64, "train.steps": 2}
    card(tmp_path / "s.yaml", base=["laptop"], settings=settings, variants=variants, concurrent=1)
    variables = {"PYTHONPATH": f"{REPOSITORY}/tests/guard:{REPOSITORY}/tests"}
    stamps = []
    for cache in ("first", "second"):
        variables["RAYSEGDA_CACHE"] = str(tmp_path / cache)
        done = command(["sweep", "s.yaml", "--out", "out"], tmp_path, variables=variables)
        assert done.code == 0, done.stderr
        models = sorted((tmp_path / "out/trials").glob("*/model.safetensors"))
        stamps.append([model.stat().st_mtime_ns for model in models])
        (saved[0] / "unet/model.safetensors").touch()
    assert stamps[0] == stamps[1]
    encoders = [api.load_model(model).architecture.encoder for model in models]
    assert encoders == ["transformers/upernet", "smp/Unet/tu-test_resnet", "foreign_networks:build"]
