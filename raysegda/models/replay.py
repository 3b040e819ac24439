"""Recording a network's passes as CUDA graphs, and replaying them.

At the papers' batch sizes a GPU runs a kernel sooner than Python can launch the next. A replay
launches all of a pass's kernels at once, and gives the same numbers.
"""

import gc
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import register_pytree_node, tree_flatten, tree_unflatten

from raysegda.models.encoders import Encoder
from raysegda.models.heads import Output
from raysegda.models.layers import blocks
from raysegda.models.precision import autocast_dtype

# Each holds memory for good. Further kinds of input are computed in the plain way.
MAX_KINDS = 8
GRADIENTS_AT_ONCE = 100  # are widened to fp32, which bounds the memory for that

register_pytree_node(Output, lambda o: ([*vars(o).values()], None), lambda v, _: Output(*v))


def replayable(network: nn.Module) -> bool:
    """Whether it has encoders, and all of them are known to suit."""
    encoders = [module for module in network.modules() if isinstance(module, Encoder)]
    return bool(encoders) and all(encoder.replayable for encoder in encoders)


class Replayed:
    """Stands in for `module.forward`, which must not draw on the host or wait for the GPU.

    A kind of input is recorded once it has been seen `patience` times. Weights may change in place.
    Their gradients are added to `.grad`, which must be zeroed and not dropped.
    """

    def __init__(self, module: nn.Module, patience: int = 0, pool: Any = None) -> None:
        self.module, self.forward, self.patience = module, module.forward, patience
        # Passes without gradients leave nothing behind, so they can share their memory.
        self.pool = pool or torch.cuda.graph_pool_handle()
        self._recordings: dict[Hashable, list[Recording]] = defaultdict(list)
        self._seen: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        leaves = tree_flatten(arguments)[0]
        described = (
            (x.shape, x.dtype, x.requires_grad) if isinstance(x, Tensor) else x for x in leaves
        )
        kind = self.module.training, torch.is_grad_enabled(), autocast_dtype(leaves[0]), *described
        with self._lock:
            if kind not in self._recordings:
                self._seen[kind] += 1
                if self._seen[kind] <= self.patience or len(self._recordings) == MAX_KINDS:
                    return self.forward(*arguments)
            # HRDA takes two passes before their backward ones, and each keeps its activations.
            if not (free := [r for r in self._recordings[kind] if not r.awaits_backward]):
                free = [Recording(self, arguments)]
                self._recordings[kind] += free
            return free[0].replay(leaves)


class Recording:
    """The forward pass for one kind of input, and the backward pass if gradients are on."""

    def __init__(self, of: Replayed, arguments: tuple[Any, ...]) -> None:
        self.module, self.forward = of.module, of.forward
        leaves, self._layout = tree_flatten(arguments)
        self._inputs = [
            x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
            for x in leaves
        ]
        self._places = [n for n, x in enumerate(leaves) if isinstance(x, Tensor)]
        self._learns, self._device = torch.is_grad_enabled(), leaves[0].device
        self._claim: Any = lambda: None
        gc.collect()  # Freeing an old graph would spoil the recording.
        # Libraries load, compile and choose their kernels in a first pass, which is not recorded.
        with _leaving_no_trace(self.module, self._device):
            self._run(nullcontext(), nullcontext(), rehearsal=True)
        self._graphs = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if self._learns else of.pool
        # Other threads, such as NCCL's, go on using the GPU.
        forwards, backwards = (
            torch.cuda.graph(g, pool, capture_error_mode="thread_local") for g in self._graphs
        )
        self._run(forwards, backwards)

    @property
    def awaits_backward(self) -> bool:
        return self._claim() is not None

    def replay(self, leaves: Sequence[Any]) -> Any:
        tensors = [leaves[place] for place in self._places]
        if self._seeds:
            # Autograd sees no weights, and would skip a pass whose inputs need no gradient.
            results = _Pass.apply(self, torch.empty(0, requires_grad=True), *tensors)
        else:
            results = self.forward_pass(tensors)
        fresh = iter(results)
        outputs = [
            leaves[self._echoes[n]] if n in self._echoes else x if x is None else next(fresh)
            for n, x in enumerate(self._outputs)
        ]
        return tree_unflatten(outputs, self._output_layout)

    @torch.no_grad()
    def forward_pass(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for place, tensor in zip(self._places, tensors, strict=True):
            self._inputs[place].copy_(tensor)
        self._graphs[0].replay()
        return tuple(result.clone() for result in self._results)  # The next replay overwrites them.

    def backward_pass(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        if any(weight.grad is not total for weight, total in self._totals[:1]):
            raise RuntimeError("A replayed network's gradients were dropped. Zero them instead.")
        for number, seed in self._seeds.items():
            seed.copy_(gradients[number])
        self._graphs[1].replay()
        self._claim = lambda: None
        found = (self._input_gradients.get(place) for place in self._places)
        return [None if gradient is None else gradient.clone() for gradient in found]

    def _run(
        self,
        forwards: AbstractContextManager[Any],
        backwards: AbstractContextManager[Any],
        rehearsal: bool = False,
    ) -> None:
        with ExitStack() as stack:
            with forwards:
                twins = stack.enter_context(_twinned(self.module, autocast_dtype(self._inputs[0])))
                output = self.forward(*tree_unflatten(self._inputs, self._layout))
            outputs, self._output_layout = tree_flatten(output)
            given = {id(self._inputs[place]): place for place in self._places}
            self._echoes = {n: given[id(x)] for n, x in enumerate(outputs) if id(x) in given}
            results = [x for x in outputs if x is not None and id(x) not in given]
            self._seeds = {n: torch.zeros_like(x) for n, x in enumerate(results) if x.requires_grad}
            if self._seeds:
                with backwards, torch.autocast(self._device.type, enabled=False):
                    self._differentiate([results[n] for n in self._seeds], twins, rehearsal)
        self._outputs = [None if x is None else True for x in outputs]
        self._results = [] if rehearsal else [result.detach() for result in results]

    def _differentiate(
        self, results: list[Tensor], twins: dict[Tensor, Tensor], rehearsal: bool
    ) -> None:
        places = [place for place in self._places if self._inputs[place].requires_grad]
        weights = [weight for weight in twins if weight.requires_grad]
        leaves = [self._inputs[place] for place in places] + [twins[w] for w in weights]
        found = torch.autograd.grad(results, leaves, [*self._seeds.values()], allow_unused=True)
        self._input_gradients = dict(zip(places, found, strict=False))
        used = [(w, g) for w, g in zip(weights, found[len(places) :], strict=True) if g is not None]
        if rehearsal:
            for weight, _ in used:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            return
        self._totals: list[Any] = [(weight, weight.grad) for weight, _ in used]
        _accumulate([(w.grad, g) for w, g in used])


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: Recording, _: Tensor, *tensors: Tensor) -> Any:
        # It ends with the backward pass, or when nothing is left that could start one.
        context.recording, recording._claim = recording, weakref.ref(context)
        return recording.forward_pass(tensors)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return None, None, *context.recording.backward_pass(gradients)


@contextmanager
def _twinned(module: nn.Module, dtype: torch.dtype | None) -> Iterator[dict[Tensor, Tensor]]:
    """Replaces each weight by a leaf that autograd has not tied to another stream.

    Autocast would take a kernel for each weight of the blocks. Here they are cast all at once.
    """
    layers = [layer for unit in blocks(module) for layer in unit.modules()] if dtype else []
    layers = [layer for layer in layers if type(layer) in (nn.Linear, nn.Conv2d)]
    wide: list[Tensor] = [w for layer in layers for w in layer.parameters() if w.dtype != dtype]
    narrow = [torch.empty_like(weight, dtype=dtype) for weight in wide]
    if wide:
        torch._foreach_copy_(narrow, [weight.detach() for weight in wide])
    values = {w: w.detach() for w in module.parameters()} | dict(zip(wide, narrow, strict=True))
    learns = torch.is_grad_enabled()
    twins: dict[Any, Any] = {
        weight: nn.Parameter(value, learns and weight.requires_grad)
        for weight, value in values.items()
    }
    own = [(m, *entry) for m in module.modules() for entry in m.named_parameters(recurse=False)]
    try:
        for owner, name, weight in own:
            owner._parameters[name] = twins[weight]
        yield twins
    finally:
        for owner, name, weight in own:
            owner._parameters[name] = weight


def _accumulate(pairs: Sequence[tuple[Any, Tensor]]) -> None:
    """Adds each gradient to its total. Torch joins the kernels only for tensors that are alike."""
    alike = defaultdict(list)
    for total, gradient in pairs:
        alike[gradient.dtype, _steps(total) == _steps(gradient)].append((total, gradient))
    for (dtype, _), members in alike.items():
        for batch in batched(members, GRADIENTS_AT_ONCE):
            totals, gradients = map(list, zip(*batch, strict=True))
            if dtype != totals[0].dtype:
                narrow, gradients = gradients, [torch.empty_like(total) for total in totals]
                torch._foreach_copy_(gradients, narrow)
            torch._foreach_add_(totals, gradients)


def _steps(tensor: Tensor) -> list[int]:
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@contextmanager
def _leaving_no_trace(module: nn.Module, device: torch.device) -> Iterator[None]:
    """On BatchNorm's statistics, or on the random draws to come."""
    kept = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    for buffer, values in kept:
        buffer.data.copy_(values)  # unseen by a backward pass that has saved it
