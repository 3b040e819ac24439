"""The one training step that every method shares."""

import os
from collections.abc import Iterable, Mapping
from typing import cast

import torch
from torch import nn

from raysegda.config.parts import uses_target
from raysegda.config.schema import Config
from raysegda.data.plan import INNER, PADDING, Batch, SamplePlan
from raysegda.models import distributed
from raysegda.models.allocator import keep_freed_memory
from raysegda.models.heads import Output
from raysegda.models.layers import as_images
from raysegda.models.losses import Criterion, class_weights
from raysegda.models.precision import compute_dtype, convolving_in
from raysegda.models.segmenter import Segmenter
from raysegda.models.trained import TrainedModel, place
from raysegda.parts.assembly import assemble
from raysegda.parts.base import Context, Group, Part, Phase, Values, View
from raysegda.parts.student import initial_student
from raysegda.runs.resolve import describe_model
from raysegda.storage.paths import locate
from raysegda.train.acceleration import Acceleration, recompute_activations
from raysegda.train.optimiser import build_optimiser, learning_rate
from raysegda.train.renormalise import renormalise
from raysegda.train.transfer import as_tensor


class Learner(nn.Module):
    """The student, the parts and their optimiser."""

    def __init__(
        self,
        config: Config,
        classes: list[str],
        device: torch.device,
        fingerprints: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.config, self.classes, self.device = config, classes, device
        dtype = compute_dtype(config.train.precision, device)
        self.student = initial_student(config, len(classes))
        place(self.student, device)
        plan = SamplePlan(config, fingerprints, classes)
        if config.model.renormalise:
            renormalise(self.student, plan)
        trained_on: dict[str, str] = {}
        for location in config.given_models.values():
            trained_on |= describe_model(locate(location))[0].trained_on
        if plan.source:
            labelled = (member.frames.dataset for member in plan.source.members)
            trained_on = trained_on | {d.manifest.fingerprint: d.location for d in labelled}
        self.context = Context(config, classes, self.student, dtype, plan, trained_on=trained_on)
        self._waiting = assemble(self.context)
        self.parts = self.context.parts
        place(self, device)
        self.optimiser = build_optimiser(config, self.student.encoder.backbone(), self)
        self._trained = [p for p in self.parameters() if p.requires_grad]
        # fp16 has too little range for small gradients, so its losses are scaled up.
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self._accelerate()
        corners, dice = config.model.align_corners, config.loss.dice
        self.source_criterion = Criterion(corners, self._class_weights(), dice)
        # Class weights and Dice widen a small class, anew in every round if the teacher follows.
        self.criterion = Criterion(corners, None, dice * (config.teacher.update == "fixed"))
        self.groups = distributed.shard(config.train.groups)
        self.last_group: Group | None = None

    def _class_weights(self) -> torch.Tensor | None:
        plan, balance = self.context.plan, self.config.loss.balance
        if not (plan.source and balance):
            return None
        return class_weights(torch.tensor(plan.class_pixels.sum(0)), balance).to(self.device)

    def _accelerate(self) -> None:
        train = self.config.train
        if train.deterministic or torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(train.deterministic)
        if self.device.type == "cpu":
            keep_freed_memory()
        if train.recompute:
            recompute_activations(self.student)
        networks: list[nn.Module] = [m for m in self.modules() if isinstance(m, Segmenter)]
        networks += [network for part in self.each_part() for network in part.fixed_networks()]
        self.acceleration = Acceleration(self.config, networks, self.device)

    def each_part(self, step: int | None = None) -> list[Part]:
        """With `step`, those that have begun to act."""
        early = step is not None and step < self.config.source_steps
        parts = cast(Iterable[tuple[str, Part]], self.parts.items())
        return [part for name, part in parts if not (early and name in self._waiting)]

    def model(self) -> TrainedModel:
        """The run's result."""
        network = self.context.teacher() if self.config.teacher.is_result else self.student
        return self.context.as_model(network)

    def begin_phase(self, step: int) -> tuple[range, SamplePlan]:
        """The steps from `step` that share one way of drawing target images, and their plan."""
        config, start = self.config, self.config.source_steps
        for role, tokens in self.context.tokens.items():
            tokens.compute(role, trained_on=role == "source" or uses_target(config))
        phases = [Phase(start)] if step < start else []
        phases += [phase for part in self.each_part(step) if (phase := part.begin_phase(step))]
        end = min([self.config.train.steps, *(phase.end for phase in phases)])
        weights = next((phase.target_weights for phase in phases if phase.target_weights), None)
        return range(step, end), SamplePlan(
            self.config, self.context.plan.fingerprints, self.classes, weights
        )

    def step(self, step: int, batch: Batch) -> Values:
        """Learn from this worker's groups. Returns their share of each loss and diagnostic."""
        with self.acceleration.applied():
            return self._step(step, batch)

    def _step(self, step: int, batch: Batch) -> Values:
        self.optimiser.zero_grad(set_to_none=not self.acceleration.replays)
        values: Values = {}
        for position, index in enumerate(self.groups):
            group = self.last_group = self._group(step, index, batch, position)
            self._learn_from(group)
            for name, value in group.diagnostics.items():
                values[name] = values.get(name, 0) + value / self.config.train.groups
        distributed.all_reduce_each([p.grad for p in self._trained if p.grad is not None])
        for parameters in self.optimiser.param_groups:
            parameters["lr"] = parameters["factor"] * learning_rate(self.config, step)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        if step < self.config.source_steps:
            for name in self._waiting & self.parts.keys():
                cast(Part, self.parts[name]).while_waiting(step)
        for part in self.each_part(step):
            values |= {k: v / distributed.world_size() for k, v in part.after_step(step).items()}
        return values

    def _group(self, step: int, index: int, batch: Batch, position: int) -> Group:
        members = slice(position * self.config.data.batch, (position + 1) * self.config.data.batch)

        def take(key: str) -> torch.Tensor:
            return as_tensor(batch[key][members], self.device)

        group = Group(self.config, step, index)
        if "source" in batch:
            labels = take("source_label").long()
            weights = take("source_weight")[:, None, None].expand_as(labels)
            group.source = View("source", as_images(take("source")), labels, weights)
            group.source.tokens = self.context.crop_tokens("source", batch["source_pick"][members])
        if "target" in batch:
            group.target = group.crop = as_images(take("target"))
            group.target_region = region = take("target_region")
            group.valid, group.usable = region != PADDING, region == INNER
            group.target_pick = batch["target_pick"][members]
            if group.age >= 0:
                tokens = self.context.crop_tokens("target", group.target_pick)
                group.target_tokens = group.crop_tokens = tokens
        return group

    def _learn_from(self, group: Group) -> None:
        """Each pass is backpropagated at once, so only one pass's activations are ever held."""
        parts = self.each_part(group.step)
        for part in parts:
            part.prepare(group)
        if self.config.supervised:
            view = group.source
            for part in parts:
                view = part.restyle(group, view)
            group.source_output = self._student_pass(group, view, self.source_criterion)
        if group.age < 0:
            return
        if self.config.teacher.enabled:
            for part in parts:
                with self.context.autocast():
                    losses = part.label(group)
                self._backward(group, losses)
            view, group.pasted = group.pseudo, torch.zeros_like(group.valid)
            for part in parts:
                view = part.mix(group, view)
            self._student_pass(group, view, self.criterion)
        for part in parts:
            for view in part.views(group):
                self._student_pass(group, view, self.criterion)

    def _student_pass(self, group: Group, view: View, criterion: Criterion) -> Output:
        group.seed_torch(f"student {view.name}")
        with self.context.autocast():
            output = self.student(view.images, view.tokens)
            losses = {view.name: self.student.loss(output, view.labels, view.weights, criterion)}
            for part in self.each_part(group.step):
                losses |= part.losses(group, view, output)
        self._backward(group, losses)
        return output.detach()

    def _backward(self, group: Group, losses: Values) -> None:
        if losses:
            total = torch.stack(list(losses.values())).sum() / self.config.train.groups
            with convolving_in(self.context.dtype):
                self.scaler.scale(total).backward()
            group.diagnostics |= {f"loss/{name}": loss.detach() for name, loss in losses.items()}
