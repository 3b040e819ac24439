"""Machines that this one is not: Macs, old cards, and wheels that do not suit the GPU."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import ray
import timm
import torch
from helpers import train_here
from ray._private import accelerators
from torch.testing import assert_close

from raysegda import api
from raysegda.config.schema import TrainSettings
from raysegda.errors import InputError
from raysegda.models.devices import best_device, gpu_problem, has_kernels
from raysegda.models.encoders.dinov2 import Transformer
from raysegda.runtime.capacity import divide
from raysegda.runtime.cluster import ray_session
from raysegda.runtime.nodes import usable_nodes

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
NO_CUDA = {"torch.cuda.is_available": False}


def card(major, minor, builds=CUDA_13):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "Card"}
    answers |= {"get_device_capability": (major, minor), "get_arch_list": builds}
    return {f"torch.cuda.{name}": answer for name, answer in answers.items()}


# What torch answers on each, and what the user must then hear.
MACHINES = {
    "mac": (NO_CUDA | {"torch.backends.mps.is_available": True}, "A Mac trains on its CPU"),
    "cpu wheel": (NO_CUDA | {"torch.backends.cuda.is_built": False}, "without CUDA.*whl/cu130"),
    "old driver": (NO_CUDA | {"torch.backends.cuda.is_built": True}, "Update the GPU's driver"),
    "v100": (card(7, 0), "capability 7.0.*whl/cu126"),
    "k80": (card(3, 7), "so old a card"),
    "old wheel": (card(12, 0, ["sm_50", "sm_90"]), "whl/cu130"),
}


def answering(answers):
    stack = ExitStack()
    stack.enter_context(patch("torch.version.cuda", "13.0"))
    for name, answer in answers.items():
        stack.enter_context(patch(name, return_value=answer))
    return stack


def detecting(monkeypatch, manager):
    """Ray finds one GPU of this make."""
    monkeypatch.setattr(manager, "get_current_node_num_accelerators", staticmethod(lambda: 1))
    monkeypatch.setattr(manager, "get_current_node_accelerator_type", staticmethod(lambda: "X"))
    # It remembers the make that it found, on this function.
    monkeypatch.setattr(accelerators.get_accelerator_manager_for_resource, "__dict__", {})


@pytest.mark.parametrize("capability", [50, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121])
def test_kernels_are_matched_to_cards_as_torch_does(capability):
    for build in (50, 60, 70, 75, 80, 86, 90, 100, 120):
        expected = torch.cuda._code_compatible_with_device(capability, build)
        assert has_kernels(capability, [f"sm_{build}"]) == expected
        assert has_kernels(capability, [f"compute_{build}"]) == (build <= capability)


def test_a_card_with_kernels_is_used():
    with answering(card(8, 9)):
        assert (gpu_problem(), best_device().type) == (None, "cuda")


@pytest.mark.ray
def test_a_gpu_that_ray_finds_and_torch_cannot_use_is_left_with_a_reason(monkeypatch):
    detecting(monkeypatch, accelerators.AppleGPUAcceleratorManager)
    with ray_session():
        assert ray.cluster_resources()["GPU"] == 1
        for answers, reason in MACHINES.values():
            with answering(answers):
                auto = TrainSettings()
                assert divide(usable_nodes(auto, 1, None), auto, 1, None).gpus == 0
                assert best_device().type == "cpu"
                with pytest.raises(InputError, match=reason):
                    usable_nodes(TrainSettings(device="gpu"), 1, None)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the workers would find this GPU")
@pytest.mark.parametrize(("machine", "make"), [("mac", "Apple"), ("cpu wheel", "Nvidia")])
def test_such_a_machine_trains_on_its_cpu(machine, make, tiny, tmp_path, monkeypatch, capsys):
    expected = train_here(tmp_path / "here", "prn", tiny).result()
    detecting(monkeypatch, getattr(accelerators, f"{make}GPUAcceleratorManager"))
    with answering(MACHINES[machine][0]):
        outcome, reason = api.train(["prn", "laptop"], tiny, out=tmp_path / "run"), gpu_problem()
    assert outcome.result.weights_sha256 == expected.weights_sha256
    assert f"GPU unused: {reason}" in capsys.readouterr().err


@pytest.mark.parametrize("grid", [(37, 37), (5, 9), (40, 16), (1, 1)])
def test_dinov2_learns_its_positions_as_timm_does(grid):
    sizes = {"depth": 1, "embed_dim": 8, "num_heads": 1}
    network = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True, **sizes).double()
    patches, found = torch.randn(2, *grid, 8).double(), []
    seeds = torch.randn(2, 1 + grid[0] * grid[1], 8).double()
    for kind in (type(network), Transformer):
        network.__class__ = kind
        tokens = network._pos_embed(patches)
        learned = network.pos_embed, network.cls_token
        found.append((tokens, torch.autograd.grad(tokens, learned, seeds)))
    assert_close(*found, atol=1e-4, rtol=1e-4)
