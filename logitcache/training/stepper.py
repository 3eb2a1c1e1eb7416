"""From gradients to new weights: optimiser, schedule, loss scaling, clipping and the moving average."""

import math
from typing import Any

import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from logitcache.config.training import TrainerConfig
from logitcache.errors import ConfigError
from logitcache.runtime.devices import Compute
from logitcache.training.learner import Learner
from logitcache.training.schedule import BatchSampler
from logitcache.training.sync import flatten, unflatten

_SGD = ("sgd", "momentum", "nesterov", "sgdp", "sgdw", "nesterovw")
_FUSED = ("sgd", "momentum", "nesterov", "adam", "adamw")
BatchNorm = nn.modules.batchnorm._BatchNorm


def learning_rate(config: TrainerConfig, module: nn.Module, trained: bool, batch_size: int) -> float:
    if config.lr:
        return config.lr
    if config.opt.lower() in _SGD:
        return (config.lr_base or (0.02 if trained else 0.1)) * batch_size / 256
    # Networks without BatchNorm, transformers above all, need smaller steps.
    robust = any(isinstance(layer, BatchNorm) for layer in module.modules())
    base = (2e-3 if trained else 8e-3) if robust else (2e-4 if trained else 1e-3)
    return (config.lr_base or base) * math.sqrt(batch_size / 256)


def weight_decay(config: TrainerConfig) -> float:
    return (1e-4 if config.opt.lower() in _SGD else 0.05) if config.weight_decay is None else config.weight_decay


class Stepper:
    def __init__(
        self, learner: Learner, config: TrainerConfig, lr: float, schedule: BatchSampler, compute: Compute
    ) -> None:
        self.learner, self.clip, self.lr = learner, config.clip_grad, lr
        self.on_cpu = compute.device.type == "cpu"
        self.fused = (
            config.opt.lower() in _FUSED and compute.device.type != "mps" and not config.opt_kwargs.get("foreach")
        )
        if config.opt.lower() in _SGD and config.freeze_epochs:  # fused SGD wants all its momentum buffers made at once
            self.fused = False
        extra = {**({"fused": True, "foreach": False} if self.fused else {}), **config.opt_kwargs}
        warmup = min(5, schedule.epochs / 10) if config.warmup_epochs is None else config.warmup_epochs
        try:
            self.optimizer = create_optimizer_v2(
                learner.student,
                config.opt,
                lr,
                weight_decay(config),
                config.momentum,
                layer_decay=config.layer_decay,
                **extra,
            )
            if own := [parameter for parameter in learner.aids().parameters() if parameter.requires_grad]:
                self.optimizer.add_param_group({"params": own})
            timing: dict[str, Any] = {
                "warmup_lr": lr / 100,
                "decay_epochs": schedule.epochs / 3,
                "warmup_prefix": False,
            }
            timing["decay_milestones"] = [schedule.epochs / 2, schedule.epochs * 3 / 4]
            # A constant rate is a step schedule that never decays; it keeps warm-up and layer decay.
            timing |= {"decay_rate": 1.0} if config.sched in ("none", "poly") else {}
            self.scheduler, _ = create_scheduler_v2(
                self.optimizer,
                "step" if config.sched == "none" else config.sched,
                schedule.epochs,
                warmup_epochs=warmup,
                step_on_epochs=False,
                updates_per_epoch=schedule.epoch_steps,
                **{**timing, **config.sched_kwargs},
            )
        except (ValueError, TypeError, AssertionError, ImportError, RuntimeError) as error:
            raise ConfigError(f"timm cannot set up opt={config.opt} with sched={config.sched}: {error}") from error
        self.fused = bool(self.optimizer.defaults.get("fused"))
        self.scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        decay = config.model_ema_decay
        self.ema = ModelEmaV3(learner.student, decay, use_warmup=True) if decay else None
        layers = [layer for layer in learner.modules() if isinstance(layer, BatchNorm) and layer.track_running_stats]
        self._statistics: list[Any] = [t for layer in layers for t in (layer.running_mean, layer.running_var)]
        self._before: Tensor | None = None

    def begin(self, step: int) -> None:
        self.scheduler.step_update(step)
        self.optimizer.zero_grad()
        self._before = flatten(self._statistics) if self._statistics else None

    def finish(self, step: int) -> Tensor:
        """Applies the gradients unless they are not finite, and returns their norm."""
        self.scaler.unscale_(self.optimizer)
        parameters = [parameter for parameter in self.learner.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], foreach=self.on_cpu or None)
        if self.clip:
            nn.utils.clip_grads_with_norm_(parameters, self.clip, norm)
        finite = norm.isfinite()
        if self.scaler.is_enabled():
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif self.fused and not self.on_cpu and self.optimizer.state:
            # A fused optimiser reads this flag on the device, so the host need not wait for it.
            self.optimizer.grad_scale, self.optimizer.found_inf = None, (~finite).float()
            self.optimizer.step()
        elif finite:
            self.optimizer.step()
        if self._before is not None and not (self.on_cpu and finite):  # the forward pass has spoilt BatchNorm too
            unflatten(torch.where(finite, flatten(self._statistics), self._before), self._statistics)
        if self.ema:
            self.ema.update(self.learner.student, step + 1)
        return norm

    @property
    def current_lr(self) -> float:
        return max(group["lr"] for group in self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        """The hyperparameters are left out: they follow from the settings."""
        state: dict[str, Any] = {"optimizer": self.optimizer.state_dict()["state"], "scaler": self.scaler.state_dict()}
        state["group_steps"] = [group.get("step") for group in self.optimizer.param_groups]  # where LAMB and Adan count
        return state | ({"model_ema": self.ema.module.state_dict()} if self.ema else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["optimizer"]})
        for group, step in zip(self.optimizer.param_groups, state["group_steps"]):
            group.update({} if step is None else {"step": step})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.ema:
            self.ema.module.load_state_dict(state["model_ema"])
