"""CUDA graphs without a GPU: a tape of operations stands in for each, on the same buffers."""

from contextlib import contextmanager

import pytest
import torch
from helpers import learner_and_plan, take_steps
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from raysegda.models.replay import MAX_KINDS, Replayed
from raysegda.train import acceleration

MIT = {"model.encoder": "mit_b0", "model.pretrained": False, "model.head": "daformer"}
MIT |= {"feature_distance.weight": 0}


class Tape(TorchDispatchMode):
    """As with a real graph, recording changes nothing, and a replay runs no Python of the model."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operation.tags, operation
        written = args[3:5] if operation is torch.ops.aten.native_batch_norm.default else []
        written = tree_leaves(args[:1]) if operation._schema.is_mutable else written
        self.overwritten += [(tensor.data, tensor.clone()) for tensor in written]
        result = operation(*args, **kwargs or {})
        if not (operation.is_view or torch.Tag.inplace_view in operation.tags):
            kept = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs, result))
            self.operations.append((operation, *kept))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, results in self.operations:
                found = operation(*args, **kwargs or {})
                for old, new in zip(tree_leaves(results), tree_leaves(found), strict=True):
                    if isinstance(new, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def recording(tape, *_, **__):
    with torch.random.fork_rng([]), tape:
        yield
    for tensor, values in reversed(tape.overwritten):
        tensor.copy_(values)


@pytest.fixture(autouse=True)
def tapes(monkeypatch):
    made = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(Tape()) or made[-1])
    monkeypatch.setattr(torch.cuda, "graph", recording)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr("gc.collect", lambda: None)  # slow, and for real graphs alone
    return made


@pytest.mark.parametrize(("presets", "model"), [("prn hrda", MIT), ("prn mic", {})])
def test_replayed_steps_give_the_plain_weights(presets, model, tiny, frozen, tapes, monkeypatch):
    settings = (tiny if model else frozen) | model | {"teacher.start": 0}
    monkeypatch.setattr(acceleration, "replayable", lambda network: True)
    found = []
    for replays in (True, False):
        monkeypatch.setattr(acceleration, "replays", lambda *_, answer=replays: answer)
        learner, plan = learner_and_plan(presets, settings)
        found.append((take_steps(learner, plan, 2), learner.state_dict()))
        assert not any("forward" in vars(module) for module in learner.modules())
    assert tapes
    assert_close(*found, atol=1e-5, rtol=1e-3)


class Block(nn.Sequential):
    pass


def test_two_passes_may_wait_for_one_backward_pass_and_weights_are_cast_as_autocast_does(tapes):
    network = nn.Sequential(Block(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 2)))
    replayed, images, found = Replayed(network), torch.randn(2, 5, 3, requires_grad=True), []
    for forward in (network, replayed, replayed):
        network.zero_grad(set_to_none=False)
        images.grad = None
        with torch.autocast("cpu", cache_enabled=False):
            forward(images[0])  # never used, so that it holds no recording
            loss = (forward(images[0]) * forward(images[1])).sum()
        loss.backward()
        found.append([loss, images.grad, *(p.grad.clone() for p in network.parameters())])
    assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)
    assert len(tapes) == 4
    network.zero_grad()
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="dropped"):
        replayed(images[0]).sum().backward()


@torch.no_grad()
def test_only_sizes_that_recur_are_recorded_and_only_so_many(tapes):
    network = nn.Linear(3, 2)
    replayed = Replayed(network, patience=2)
    for count in [*range(20, 40), *[size for size in range(1, MAX_KINDS + 3) for _ in range(4)]]:
        network.weight.mul_(0.9)
        assert_close(replayed(rows := torch.randn(count, 3)), network(rows))
    assert sum(bool(tape.operations) for tape in tapes) == MAX_KINDS
