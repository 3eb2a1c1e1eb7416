"""From gradients to new weights: optimiser, schedule, loss scaling, clipping and the moving average.

`begin` is the host's part of a step. `update` touches tensors only, so that it can be replayed as a graph.
"""

from typing import Any

import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from logitcache.config.training import OptimizerConfig
from logitcache.errors import ConfigError
from logitcache.models.model import BatchNorm
from logitcache.runtime.devices import Compute
from logitcache.training.batches.sampler import BatchSampler
from logitcache.training.step import optimizer_defaults
from logitcache.training.step.student_loss import StudentLoss
from logitcache.training.sync.allreduce import flatten, unflatten

FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_PATIENCE = 2000  # finite steps in a row before the scale doubles


class Optimization:
    def __init__(
        self,
        task: StudentLoss,
        config: OptimizerConfig,
        sampler: BatchSampler,
        compute: Compute,
        first_sizes: dict[str, float] | None = None,
    ) -> None:
        """`config` has a learning rate and its weight decay filled in. `first_sizes` are a resumed run's."""
        device = compute.device
        self._sizes = (first_sizes or optimizer_defaults.tensor_sizes(task)) if config.relative_lr else None
        self.config = config
        self.current_lr = 0.0
        self.decides_on_device = device.type != "cpu"
        """Whether a step that is not finite is skipped without the host looking."""
        self._task = task
        self._sampler = sampler
        self._device = device
        decay = config.model_ema_decay
        self.ema = ModelEmaV3(task.student, decay, use_warmup=True) if decay else None

        # CUDA's fused kernels read a float32 rate. The CPU's round like a Python float only with float64.
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        self._ema_weight = torch.zeros((), dtype=dtype, device=device)
        self._loss_scale = torch.full((), FIRST_LOSS_SCALE, device=device) if compute.precision == "fp16" else None
        self._finite_streak = torch.zeros((), device=device)
        self._build()

    def rebuild(self) -> None:
        """Follows a change of the student's parameters. Those that are still there keep their state."""
        names = {parameter: name for name, parameter in self._task.named_parameters()}
        state = optimizer_defaults.optimizer_state(self.optimizer, {each: names.get(each, "") for each in self._names})
        self._build()
        self._load_optimizer_state(state)

    def _build(self) -> None:
        """Makes everything that depends on which parameters and buffers there are."""
        task, config = self._task, self.config
        self._names = {parameter: name for name, parameter in task.named_parameters()}
        try:
            self.optimizer = _optimizer(task, config, self._device)
            if self._sizes:
                sizes = {
                    each: self._sizes.get(name, optimizer_defaults.USUAL_SIZE) for each, name in self._names.items()
                }
                optimizer_defaults.scale_rates(self.optimizer, sizes)
            self.scheduler = _scheduler(self.optimizer, config, self._sampler)
        except (ValueError, TypeError, AssertionError, ImportError, RuntimeError) as error:
            raise ConfigError(f"timm cannot set up opt={config.opt} with sched={config.sched}: {error}") from error
        self.fused = bool(self.optimizer.defaults.get("fused"))
        self._rates = [torch.zeros_like(self._ema_weight) for _ in self.optimizer.param_groups]
        layers = [layer for layer in task.modules() if isinstance(layer, BatchNorm) and layer.track_running_stats]
        self._statistics: list[Any] = [t for layer in layers for t in (layer.running_mean, layer.running_var)]
        self._statistics_before = flatten(self._statistics) if self._statistics else None
        self.has_stepped = False

    def begin(self, step: int) -> None:
        self.scheduler.step_update(step)
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self.current_lr = max(group["lr"] / group.get("size", 1) for group in self.optimizer.param_groups)
        scalars = [*self._rates, self._ema_weight]
        torch._foreach_zero_(scalars)
        torch._foreach_add_(scalars, [*rates, 1 - self.ema.get_decay(step + 1) if self.ema else 0.0])
        for group, rate in zip(self.optimizer.param_groups, self._rates):
            if self.fused:
                group["lr"] = rate

    def before_forward(self) -> None:
        self.optimizer.zero_grad()
        if self._statistics_before is not None:
            self._statistics_before.copy_(flatten(self._statistics))

    def scaled(self, loss: Tensor) -> Tensor:
        """In fp16, small gradients would round to 0."""
        return loss if self._loss_scale is None else loss * self._loss_scale

    @torch.no_grad()
    def update(self) -> Tensor:
        """Applies the gradients unless they are not finite, and returns their norm."""
        parameters = [parameter for parameter in self._names if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters]
        if self._loss_scale is not None:
            torch._foreach_mul_(gradients, self._loss_scale.reciprocal())  # type: ignore[arg-type]
        norm = nn.utils.get_total_norm(gradients, foreach=gradients[0].is_cpu or None)  # type: ignore[arg-type,union-attr]
        if self.config.clip_grad:
            nn.utils.clip_grads_with_norm_(parameters, self.config.clip_grad, norm)
        finite = norm.isfinite()
        self._step_optimizer(finite)
        if self._statistics_before is not None and (self.decides_on_device or not finite):
            # The forward pass has spoilt BatchNorm's statistics too.
            unflatten(torch.where(finite, flatten(self._statistics), self._statistics_before), self._statistics)
        if self._loss_scale is not None:
            self._adapt_loss_scale(self._loss_scale, finite)
        if self.ema:
            self._update_average(self.ema.module)
        return norm

    def _step_optimizer(self, finite: Tensor) -> None:
        optimizer: Any = self.optimizer
        # A fused optimiser can read the flag itself, though not while it makes its state.
        if self.fused and self.decides_on_device and self.has_stepped:
            optimizer.grad_scale, optimizer.found_inf = None, (~finite).float()
            for group in optimizer.param_groups:  # fused kernels are the same either way, but torch insists
                group["capturable"] = finite.is_cuda and torch.cuda.is_current_stream_capturing()
            optimizer.step()
        elif finite:
            optimizer.step()
            self.has_stepped = True

    def _adapt_loss_scale(self, scale: Tensor, finite: Tensor) -> None:
        streak = (self._finite_streak + 1) * finite
        grows = streak >= LOSS_SCALE_PATIENCE
        scale.mul_(torch.where(finite, 1.0 + grows, 0.5))
        self._finite_streak.copy_(streak * ~grows)

    def _update_average(self, average: nn.Module) -> None:
        """As timm's own update, but with the decay in a tensor."""
        pairs = list(zip(average.state_dict().values(), self._task.student.state_dict().values()))
        slow, fast = map(list, zip(*(pair for pair in pairs if pair[0].is_floating_point())))
        steps = torch._foreach_sub(fast, slow)
        torch._foreach_mul_(steps, self._ema_weight)
        torch._foreach_add_(slow, steps)
        if counters := [pair for pair in pairs if not pair[0].is_floating_point()]:
            torch._foreach_copy_([kept for kept, _ in counters], [counted for _, counted in counters])

    def changing(self) -> dict[str, list[Tensor]]:
        """Every tensor that `update` changes, beside the gradients."""
        states = [value for state in self.optimizer.state.values() for value in state.items()]
        groups = {"weights": list(self._names), "BatchNorm statistics": self._statistics}
        for key, value in states:
            if isinstance(value, Tensor):
                groups.setdefault(f"optimiser state ({key})", []).append(value)
        if self._loss_scale is not None:
            groups["loss scales"] = [self._loss_scale, self._finite_streak]
        if self.ema:
            groups["averaged weights"] = list(self.ema.module.state_dict().values())
        return groups

    def state_dict(self) -> dict[str, Any]:
        state = optimizer_defaults.optimizer_state(self.optimizer, self._names)
        state["tensor_sizes"] = self._sizes
        state["scaler"] = {}  # with the keys of torch's GradScaler
        if self._loss_scale is not None:
            state["scaler"] = {"scale": float(self._loss_scale), "_growth_tracker": int(self._finite_streak)}
        if self.ema:
            state["model_ema"] = self.ema.module.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_optimizer_state(state)
        if state["scaler"] and self._loss_scale is not None:
            self._loss_scale.fill_(state["scaler"]["scale"])
            self._finite_streak.fill_(state["scaler"]["_growth_tracker"])
        if self.ema:
            self.ema.module.load_state_dict(state["model_ema"])

    def _load_optimizer_state(self, state: dict[str, Any]) -> None:
        # A change of shape adds and removes groups of one size, so those cannot be matched by their order.
        optimizer_defaults.load_optimizer_state(
            self.optimizer, self._names, state | {"groups": []} if self._sizes else state
        )
        for parameter, values in self.optimizer.state.items():
            # Fused kernels go through memory in order, so state must be laid out like its parameter.
            alike = {k: v for k, v in values.items() if isinstance(v, Tensor) and v.shape == parameter.shape and v.ndim}
            values.update({k: torch.empty_like(parameter, dtype=v.dtype).copy_(v) for k, v in alike.items()})
        if self.fused and any("momentum_buffer" in values for values in self.optimizer.state.values()):
            # Fused SGD wants a momentum buffer for every parameter, or for none.
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    self.optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


def _optimizer(task: StudentLoss, config: OptimizerConfig, device: torch.device) -> torch.optim.Optimizer:
    fused = (
        config.opt.lower() in optimizer_defaults.FUSED and device.type != "mps" and not config.opt_kwargs.get("foreach")
    )
    if config.opt.lower() in optimizer_defaults.SGD and config.freeze_epochs:
        fused = False  # fused SGD wants all its momentum buffers made at once
    optimizer = create_optimizer_v2(
        task.student,
        config.opt,
        config.peak_lr,
        config.weight_decay,
        config.momentum,
        layer_decay=config.layer_decay,
        **{**({"fused": True, "foreach": False} if fused else {}), **config.opt_kwargs},
    )
    if own := [parameter for parameter in task.auxiliary_modules().parameters() if parameter.requires_grad]:
        optimizer.add_param_group({"params": own})
    return optimizer


def _scheduler(optimizer: torch.optim.Optimizer, config: OptimizerConfig, sampler: BatchSampler) -> Any:
    epochs = sampler.epochs
    timing: dict[str, Any] = {
        "warmup_lr": config.peak_lr / 100,
        "warmup_prefix": False,
        "decay_epochs": epochs / 3,
        "decay_milestones": [epochs / 2, epochs * 3 / 4],
    }
    if config.sched in ("none", "poly"):  # a constant rate is a step schedule that never decays, and keeps the warm-up
        timing["decay_rate"] = 1.0
    scheduler, _ = create_scheduler_v2(
        optimizer,
        "step" if config.sched == "none" else config.sched,
        epochs,
        warmup_epochs=min(5, epochs / 10) if config.warmup_epochs is None else config.warmup_epochs,
        step_on_epochs=False,
        updates_per_epoch=sampler.epoch_steps,
        **{**timing, **config.sched_kwargs},
    )
    return scheduler
