"""A GPU for machines without one: tensors that torch takes for CUDA's, computed on the CPU.

torch's own FakeTensor has no values, and so cannot pass a decision such as DTU's. These have, and
the whole loop runs on them, under CUDA's autocast rules. What a GPU would refuse is refused, and
each time that the host would wait for one is noted. No CUDA kernel runs.
"""

import sys
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import raysegda

aten = torch.ops.aten
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
PACKAGE = str(Path(raysegda.__file__).parent)
ATTENTION = F.scaled_dot_product_attention
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# From the documentation of torch.use_deterministic_algorithms, with the antialiased resizes.
UNREPEATABLE = {
    getattr(aten, f"{name}_backward")
    for name in (
        *("_adaptive_avg_pool2d", "adaptive_max_pool2d", "grid_sampler_2d", "reflection_pad2d"),
        *("upsample_bilinear2d", "_upsample_bilinear2d_aa", "replication_pad2d"),
        *("upsample_bicubic2d", "_upsample_bicubic2d_aa"),
    )
}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=GPU)
        torch._C._set_conj(tensor, values.is_conj())
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise RuntimeError("This tensor has outlived its fake GPU.")

    # With these two, a parameter that is moved stays the same object, as on a real GPU.

    def __tensor_flatten__(self):
        return ["on_cpu"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnGpu(inner["on_cpu"])

    def __repr__(self):
        return f"OnGpu({self.on_cpu})"

    def tolist(self):
        return self.cpu().tolist()

    # Autograd wants a real stream for a CUDA gradient. So within it, gradients are the CPU's.

    def backward(self):
        with patch.object(FakeGpu, "in_backward", True):
            torch.autograd.backward(self, torch.ones_like(self.on_cpu))

    @property
    def grad(self):
        values = torch.Tensor.grad.__get__(self)
        return None if values is None else OnGpu(getattr(values, "on_cpu", values))

    @grad.setter
    def grad(self, values):
        torch.Tensor.grad.__set__(self, values)


class FakeGpu(TorchDispatchMode):
    in_backward = False

    def __init__(self):
        super().__init__()
        self.waits = Counter()  # by raysegda's file and function
        self.rounded_convolutions = 0  # those in fp32 that cuDNN may do in TF32
        self._pinned = weakref.WeakSet()

    def pin(self, tensor):
        pinned = tensor.clone()
        self._pinned.add(pinned.untyped_storage())
        return pinned

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, inputs = dict(kwargs or {}), []

        def unwrapped(tensor):
            inputs.append(tensor)
            return getattr(tensor, "on_cpu", tensor)

        plain = _each(unwrapped, list(args))
        options = {key: _each(unwrapped, value) for key, value in kwargs.items()}
        on_gpu = any(isinstance(tensor, OnGpu) for tensor in inputs)
        to_gpu = kwargs["device"].type == "cuda" if kwargs.get("device") else on_gpu
        if not (on_gpu or to_gpu):
            return operation(*args, **kwargs)
        self._check_kernel(operation, args)
        recomputing = torch._C._current_graph_task_id() >= 0 and torch.is_grad_enabled()
        if self.in_backward and not (recomputing or operation is aten.detach.default):
            to_gpu = False
        else:
            self._check_devices(operation, args, kwargs, inputs, to_gpu)
        options |= {"device": CPU} if "device" in options else {}
        if operation in (aten._softmax.default, aten._log_softmax.default) and plain[2]:
            plain[0], plain[2] = plain[0].float(), False  # Only CUDA widens fp16 by itself.
        result = operation(*plain, **options)
        if torch.Tag.inplace_view in operation.tags:
            with self:
                args[0].data = OnGpu(result)
        given = {id(getattr(tensor, "on_cpu", tensor)): tensor for tensor in inputs}

        def wrapped(tensor):
            if operation._schema.is_mutable and id(tensor) in given:
                return given[id(tensor)]
            return OnGpu(tensor) if to_gpu else tensor

        return _each(wrapped, result)

    def _check_devices(self, operation, args, kwargs, inputs, to_gpu):
        kind, on_host = operation.overloadpacket, [t for t in inputs if not isinstance(t, OnGpu)]
        if kind in COPIES:
            origin = args[kind is aten.copy_]
            to_gpu = isinstance(args[0], OnGpu) if kind is aten.copy_ else to_gpu
            queued = kwargs.get("non_blocking") or args[2:] == (True,)
            pinned = not isinstance(origin, OnGpu) and origin.untyped_storage() in self._pinned
            waits = isinstance(origin, OnGpu) != to_gpu and not (queued and pinned)
        elif kind in INDEXING and isinstance(args[0], OnGpu):
            indices = [index for index in args[1] if index is not None]
            waits = any(i.dtype == torch.bool or not isinstance(i, OnGpu) for i in indices)
            _refuse_mix(operation, [t for t in args[2:3] if not isinstance(t, OnGpu)])
        else:
            written = inputs[:1] if operation._schema.is_mutable else []
            _refuse_mix(operation, [] if "device" in kwargs else on_host, written)
            waits = bool(READS.intersection(operation.tags))
        if waits:
            self.waits[_caller()] += 1

    def _check_kernel(self, operation, args):
        kind = operation.overloadpacket
        if kind in UNREPEATABLE and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{operation} does not have a deterministic implementation")
        if kind in (aten.convolution, aten.convolution_backward) and args[0].dtype == torch.float32:
            self.rounded_convolutions += torch.backends.cudnn.allow_tf32


def _each(change, value):
    if isinstance(value, list | tuple):
        return type(value)([_each(change, member) for member in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _refuse_mix(operation, on_host, written=()):
    """A number on the host may take part, as it is passed with the kernel's launch."""
    if any(t.ndim for t in on_host) or not all(isinstance(t, OnGpu) for t in written):
        raise RuntimeError(f"{operation} expected all tensors to be on the same device")


def _caller():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    if frame is None:
        return "outside raysegda"
    file = Path(frame.f_code.co_filename).relative_to(PACKAGE).as_posix()
    return f"{file}:{frame.f_code.co_qualname.partition('.<')[0]}"


def _attention(*args, **kwargs):
    """torch would ask the card which of its fused kernels to use."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return ATTENTION(*args, **kwargs)


@cache
def _without_driver():
    """For good. Autograd would ask the driver about streams, unless another accelerator is set."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("absent")
    torch._C._ensureCUDADeviceGuardSet()


@contextmanager
def fake_gpu(bf16=True):
    """Makes `GPU` usable. Without `bf16` it is an older card. Needs a process of its own."""
    _without_driver()
    gpu = FakeGpu()
    stream = SimpleNamespace(record_event=lambda: None, wait_event=lambda event: None)
    answers = {
        **{"is_available": True, "is_bf16_supported": bf16, "current_device": 0, "device_count": 1},
        **{"get_device_capability": (9, 0) if bf16 else (7, 5), "get_device_name": "Fake GPU"},
        **{"get_arch_list": ["sm_75", "sm_90"], "is_current_stream_capturing": False},
        **{"Stream": stream, "current_stream": stream, "stream": nullcontext()},
        **{"max_memory_reserved": 2e9, "mem_get_info": (0, 8 * 10**9)},
        **dict.fromkeys(["empty_cache", "set_sync_debug_mode"]),
        **dict.fromkeys(["_lazy_init", "synchronize", "reset_peak_memory_stats", "manual_seed"]),
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, a=answer, **__: a))
        stack.enter_context(patch.object(torch.Tensor, "pin_memory", lambda t: gpu.pin(t)))
        stack.enter_context(patch.object(torch.Tensor, "record_stream", lambda *_: None))
        stack.enter_context(
            patch.object(torch.accelerator, "current_accelerator", lambda **_: None)
        )
        stack.enter_context(patch.object(F, "scaled_dot_product_attention", _attention))
        # It has no graphs, so every pass is computed in the plain way.
        stack.enter_context(patch.object(torch.cuda, "graph_pool_handle", object))
        stack.enter_context(patch("raysegda.models.replay.MAX_KINDS", 0))
        for switch, value in (
            (torch._C._set_only_lift_cpu_tensors, True),  # so that torch.tensor's copy is seen
            (torch._C._set_cudnn_enabled, False),
        ):
            switch(value)
            stack.callback(switch, not value)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield stack.enter_context(gpu)


def for_good(stack=ExitStack()):  # noqa: B008
    stack.enter_context(fake_gpu())
