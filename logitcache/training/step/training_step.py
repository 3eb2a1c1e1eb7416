"""One training step: a part for the host, and two parts that touch tensors only and can be replayed as graphs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from logitcache.config.training import StepConfig
from logitcache.errors import ConfigError
from logitcache.models import students
from logitcache.models.model import BatchNorm
from logitcache.replay import draws, order
from logitcache.replay.batch import Batch
from logitcache.runtime import memory
from logitcache.runtime.devices import Compute
from logitcache.runtime.graphs import Graphed, Graphs, Outputs
from logitcache.runtime.memory import Reclaimable, Snapshot
from logitcache.runtime.ranks import World
from logitcache.training.batches.sampler import BatchSampler
from logitcache.training.step.meter import Meter
from logitcache.training.step.optimization import Optimization
from logitcache.training.step.student_loss import StudentLoss, TargetSource
from logitcache.training.sync.allreduce import AllReduce, BufferAllReduce, GradientBuffer, Sync
from logitcache.training.sync.pairwise import PairwiseGossip
from logitcache.training.sync.push_sum import Gossip

MEMORY_ADVICE = "Lower -b, or raise grad_accum_steps."


def reseed(device: torch.device, *coordinates: int) -> None:
    seed = int(draws.hashed(draws.Stream.TORCH, *coordinates)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


@dataclass
class TrainingStep:
    config: StepConfig
    loss: StudentLoss
    source: TargetSource
    optimization: Optimization
    sampler: BatchSampler
    compute: Compute
    world: World
    graphs: Graphs
    reclaimable: Reclaimable

    def __post_init__(self) -> None:
        self.meter = Meter(self.compute.device)
        self.batch_share = self.world.rank  # which part of the batch this rank has
        self.drop_path_share = torch.zeros((), device=self.compute.device)
        if reason := self._graph_obstacle():
            self.graphs.rule_out(reason)
        self._buffers_gradients = self.graphs.enabled  # for good: a rank that drops its graphs must sync as before
        self._build()

    @contextlib.contextmanager
    def rebuilding(self) -> Iterator[None]:
        """The student's parameters may change within. The optimiser, the sync and the graphs then follow."""
        for parameter in self._trainable.values():
            parameter.requires_grad_()  # `freeze_epochs` freezes them again at the next step
        self._graphed_backward.forget()
        self._graphed_update.forget()
        self.loss.zero_grad()
        yield
        self.compute.place(self.loss.student)
        if self.optimization.ema:
            self.compute.place(self.optimization.ema.module).eval()
        self.optimization.rebuild()
        self._build()

    def _build(self) -> None:
        """Makes everything that depends on which parameters and buffers there are."""
        self._head = students.head_names(self.loss.student)
        self._trainable = {name: p for name, p in self.loss.student.named_parameters() if p.requires_grad}
        self._frozen: bool | None = None
        self._undo: Snapshot | None = None
        self._gradients: GradientBuffer | None = None
        if self._buffers_gradients:
            self._gradients = GradientBuffer([p for p in self.loss.parameters() if p.requires_grad])
            self.optimization.decides_on_device = True
        self._graphed_backward = Graphed(self.graphs, self.reclaimable)
        self._graphed_update = Graphed(self.graphs, self.reclaimable)
        self._fixed = [parameter for parameter in self.loss.extras.parameters() if not parameter.requires_grad]
        self.sync = self._sync()

    def __call__(self, batch: Batch, step: int) -> None:
        self._begin(step)
        self._backward_with_room(batch, step)
        self.sync.after_backward()
        self._apply_gradients()
        self.sync.after_step(step)
        self.meter.steps += 1
        self.meter.views += len(batch)

    def _begin(self, step: int) -> None:
        """The host's part: seeds, modes and schedules."""
        reseed(self.compute.device, self.sampler.seed, step, self.batch_share)
        self._set_modes(frozen=step < self.optimization.config.freeze_epochs * self.sampler.epoch_steps)
        if self.config.drop_path_ramp:
            self.drop_path_share.fill_(step / self.sampler.steps)
        for method in self.loss.methods:
            method.begin(step)
        self.optimization.begin(step)

    def _backward(self, batch: Batch) -> Outputs:
        """Targets, forward pass, loss and gradients."""
        self.optimization.before_forward()
        for method in self.loss.methods:
            method.update(self.loss.student)
        parts = self.config.grad_accum_steps
        for number in range(parts):
            part = batch.part(order.share(len(batch), number, parts)) if parts > 1 else batch
            teacher = self.source.output(part, self.loss.teacher_layers)
            with self.sync.accumulating() if number + 1 < parts else contextlib.nullcontext():
                with self.compute.autocast():
                    output = self.sync.module(part, teacher)  # StudentLoss.forward, wrapped for DDP if need be
                # Ranks are averaged, and parts may differ in size: each view must count the same.
                share = len(part) * self.world.size / self.sampler.batch_size
                self.optimization.scaled(output.loss * share).backward()
            self.meter.add_part(len(part), output, self.loss.task.hits(output.outputs, part, teacher))
        if self._gradients:
            self._gradients.collect(zeros_for_unused=isinstance(self.sync, BufferAllReduce))
        return {}

    def _update(self, _: Sequence[Tensor]) -> Outputs:
        """Clipping, optimiser and moving average."""
        self.meter.add_step(self.optimization.update())
        return {}

    def _backward_with_room(self, batch: Batch, step: int) -> None:
        def backward() -> None:
            self._graphed_backward(
                lambda given: self._backward(batch.with_tensors(given)),
                batch.tensors(),
                self._changed_by_backward,
                (self._frozen, *(method.mode for method in self.loss.methods)),
            )

        def undo() -> None:
            assert self._undo
            self._undo.restore()
            self._begin(step)

        # A rank cannot take back what it has sent to the others in the middle of a step.
        uses_ddp = self._gradients is None and self.config.sync == "allreduce"
        talks = self.world.size > 1 and (uses_ddp or self._gathers())
        if talks or not (self.reclaimable.can_shrink or self.graphs.enabled):
            try:
                return backward()
            except torch.OutOfMemoryError as error:
                resident = " resident_mb=0 frees the images on it." if self.reclaimable.can_shrink else ""
                raise memory.out_of_memory(MEMORY_ADVICE + resident) from error
        self._undo = self._undo or Snapshot([*self.loss.buffers(), *self._fixed, self.meter.sums])
        self._undo.take()
        memory.with_room(backward, self.reclaimable, MEMORY_ADVICE, undo)

    def _apply_gradients(self) -> None:
        try:
            if self.optimization.has_stepped:
                self._graphed_update(self._update, state=self._changed_by_update, mode=self._frozen)
            else:  # the host must look until then, and in fp16 the first few steps may overflow
                self._update(())
        except torch.OutOfMemoryError as error:  # half an update cannot be taken back
            raise memory.out_of_memory(f"{MEMORY_ADVICE} resident_mb=0 and graphs=false free memory too.") from error

    def _set_modes(self, frozen: bool) -> None:
        if frozen == self._frozen and self.loss.student.training:
            return
        self._frozen = frozen
        self.loss.train()
        for name, parameter in self._trainable.items():
            parameter.requires_grad_(not frozen or name in self._head)
        for layer in self.loss.student.modules():
            if isinstance(layer, BatchNorm) and (frozen or self.config.freeze_bn):
                layer.eval()

    def _changed_by_backward(self) -> dict[str, list[Tensor]]:
        assert self._gradients
        buffers = list(self.loss.buffers())
        return {
            "gradients": [self._gradients.flat],
            "buffers": [*(buffer for buffer in buffers if buffer.is_floating_point()), *self._fixed],
            "counters": [buffer for buffer in buffers if not buffer.is_floating_point()],
            "figures": [self.meter.sums],
        }

    def _changed_by_update(self) -> dict[str, list[Tensor]]:
        assert self._gradients
        return {**self.optimization.changing(), "gradients": [self._gradients.flat], "figures": [self.meter.sums]}

    def _gathers(self) -> bool:
        return self.config.sync_bn or any(method.graph_obstacle for method in self.loss.methods)

    def _graph_obstacle(self) -> str | None:
        if not self.optimization.fused:
            return f"opt={self.optimization.config.opt} has no fused kernel with these settings"
        if self.config.sync_bn and self.world.size > 1:
            return "sync_bn exchanges statistics within the step"
        if any(parameter.dtype != torch.float32 for parameter in self.loss.parameters()):
            return "the student has parameters that are not float32"
        return next((method.graph_obstacle for method in self.loss.methods if method.graph_obstacle), None)

    def _sync(self) -> Sync:
        if self.world.size > 1 and self.config.sync == "gossip_async":
            gathering = [method.name for method in self.loss.methods if method.gathers_from_ranks]
            if self.config.sync_bn or gathering:
                culprit = gathering[0] if gathering else "sync_bn"
                raise ConfigError(f"{culprit} needs all ranks at the same step. Use sync=allreduce or sync=gossip.")
            return PairwiseGossip(self.loss, self.world)
        if self.world.size > 1 and self.config.sync != "allreduce":
            return Gossip(self.loss, self.world, overlap=self.config.sync == "gossip_overlap")
        if self.world.size > 1 and self._gradients:
            return BufferAllReduce(self.loss, self.world, self._gradients)
        unused = self.loss.leaves_parameters_unused or self.optimization.config.freeze_epochs > 0
        return AllReduce(self.loss, self.world, some_unused=unused)
