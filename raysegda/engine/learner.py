"""The one training step that every method shares."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from raysegda import distributed
from raysegda.config.schema import Config
from raysegda.data.plan import Batch
from raysegda.engine.optimiser import build_optimiser, learning_rate
from raysegda.models.layers import as_images
from raysegda.models.segmenter import Output, Segmenter
from raysegda.models.trained import TrainedModel, place
from raysegda.parts.assembly import assemble
from raysegda.parts.base import Context, Group, Losses, Part, View, seed_torch
from raysegda.parts.pixels import cross_entropy
from raysegda.seeding import generator


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class Learner(nn.Module):
    """The student, the parts and their optimiser."""

    def __init__(self, config: Config, classes: list[str], device: torch.device) -> None:
        super().__init__()
        self.config, self.classes, self.device = config, classes, device
        precision = config.train.precision
        self.bf16 = has_bf16(device) if precision == "auto" else precision == "bf16"
        seed_torch(generator(config.seed, 0, 0, "init student"))
        self.student = Segmenter(config.model, len(classes))
        self.parts = assemble(Context(config, classes, self.student))
        place(self, device)
        self.optimiser = build_optimiser(config, self.student.encoder, self)
        self.groups = distributed.my_share(config.train.groups)
        self.last_group: Group | None = None

    def each_part(self) -> Iterator[Part]:
        return cast(Iterator[Part], iter(self.parts.values()))

    def model(self) -> TrainedModel:
        return TrainedModel(
            self.student, self.config.model, self.classes, self.config.data.target_size
        )

    def step(self, step: int, batch: Batch) -> dict[str, Tensor]:
        """Learn from this worker's groups. Returns their share of each loss and diagnostic."""
        self.optimiser.zero_grad()
        values: dict[str, Tensor] = {}
        for position, index in enumerate(self.groups):
            group = self.last_group = self._group(step, index, batch, position)
            self._learn_from(group)
            for name, value in group.diagnostics.items():
                values[name] = values.get(name, 0) + value / self.config.train.groups
        distributed.total_each([p.grad for p in self.parameters() if p.grad is not None])
        for parameters in self.optimiser.param_groups:
            parameters["lr"] = parameters["factor"] * learning_rate(self.config, step)
        self.optimiser.step()
        for part in self.each_part():
            part.after_step(step)
        return values

    def _group(self, step: int, index: int, batch: Batch, position: int) -> Group:
        size = self.config.data.batch
        crops = {
            key: torch.tensor(array[position * size : (position + 1) * size], device=self.device)
            for key, array in batch.items()
        }
        group = Group(self.config.seed, step, index)
        if "source" in crops:
            labels = crops["source_label"].long()
            weights = torch.ones((), device=self.device).expand_as(labels)
            group.source = View("source", as_images(crops["source"]), labels, weights)
        if "target" in crops:
            group.target = as_images(crops["target"])
            group.target_valid = crops["target_valid"].bool()
        return group

    def _learn_from(self, group: Group) -> None:
        """Each pass is backpropagated at once, so only one pass's activations are ever held."""
        if self.config.data.source:
            for part in self.each_part():
                part.restyle(group)
            group.source_output = self._student_pass(group, group.source)
        if self.config.teacher.enabled:
            for part in self.each_part():
                with self._autocast():
                    losses = part.label(group)
                self._backward(group, losses)
            view = group.pseudo
            for part in self.each_part():
                view = part.mix(group, view)
            self._student_pass(group, view)

    def _student_pass(self, group: Group, view: View) -> Output:
        group.seed_torch(f"student {view.name}")
        with self._autocast():
            output = self.student(view.images)
            losses = {view.name: cross_entropy(output.logits, view.labels, view.weights)}
            for part in self.each_part():
                losses |= part.losses(group, view, output)
        self._backward(group, losses)
        return output.detach()

    def _backward(self, group: Group, losses: Losses) -> None:
        if losses:
            (torch.stack(list(losses.values())).sum() / self.config.train.groups).backward()
            group.diagnostics |= {f"loss/{name}": loss.detach() for name, loss in losses.items()}

    def _autocast(self) -> torch.autocast:
        # No cache: a weight first cast under no_grad would stay cut off from its gradient.
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def synchronise_buffers(self) -> None:
        """Average BatchNorm's statistics, which each worker gathers from its own groups."""
        norms = [m for m in self.modules() if isinstance(m, nn.BatchNorm2d) and m.training]
        statistics = [b for norm in norms for b in norm.buffers() if b.is_floating_point()]
        distributed.total_each(statistics, 1 / distributed.world_size())
