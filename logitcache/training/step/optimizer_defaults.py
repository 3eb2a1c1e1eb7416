"""Which learning rate and weight decay suit one of timm's optimisers, and whether a run with it can be resumed."""

import collections
import io
import math
from typing import Any

import torch
from timm.optim import create_optimizer_v2
from torch import nn

from logitcache.config.training import OptimizerConfig
from logitcache.errors import ConfigError, first_line
from logitcache.models.model import BatchNorm

SGD = ("sgd", "momentum", "nesterov", "sgdp", "sgdw", "nesterovw")
FUSED = ("sgd", "momentum", "nesterov", "adam", "adamw")
L2_DECAY = 1e-4  # for optimisers that add it to the gradient
DECOUPLED_DECAY = 0.05
SMALLEST_VECTOR = 0.02  # a bias or a scale may start at 0, and still has to learn
USUAL_SIZE = 0.05


def learning_rate(config: OptimizerConfig, module: nn.Module, trained: bool, batch_size: int) -> float:
    if config.lr:
        return config.lr
    if config.opt.lower() in SGD:
        return (config.lr_base or (0.02 if trained else 0.1)) * batch_size / 256
    # Networks without BatchNorm, transformers above all, need smaller steps.
    robust = any(isinstance(layer, BatchNorm) for layer in module.modules())
    base = (2e-3 if trained else 8e-3) if robust else (2e-4 if trained else 1e-3)
    return (config.lr_base or base) * math.sqrt(batch_size / 256)


def tensor_sizes(module: nn.Module) -> dict[str, float]:
    """Each parameter's root mean square, to half an octave, so that few groups of them share a rate."""
    sizes = {}
    for name, parameter in module.named_parameters():
        size = float(parameter.detach().float().square().mean().sqrt())
        size = max(size, SMALLEST_VECTOR) if parameter.squeeze().ndim < 2 else size
        sizes[name] = 2 ** (round(2 * math.log2(size)) / 2) if 1e-4 < size < math.inf else SMALLEST_VECTOR
    return sizes


def scale_rates(optimizer: torch.optim.Optimizer, sizes: dict[Any, float]) -> None:
    """Divides the groups by their parameters' sizes. timm's schedules multiply a group's rate by its `lr_scale`."""
    groups = []
    for group in optimizer.param_groups:
        by_size = collections.defaultdict(list)
        for parameter in group["params"]:
            by_size[sizes[parameter]].append(parameter)
        for size, parameters in by_size.items():
            groups.append({**group, "params": parameters, "size": size, "lr_scale": size * group.get("lr_scale", 1)})
    optimizer.param_groups[:] = groups


def weight_decay(config: OptimizerConfig) -> float:
    """AdamW's usual 0.05 would swamp the gradient of an optimiser that adds the two."""
    if config.weight_decay is not None:
        return config.weight_decay
    name = config.opt.lower()
    if name == "adamw":
        return DECOUPLED_DECAY
    if name in SGD or "sgd" in name or "lar" in name:  # LARS and LARC are SGD with a rate for each layer
        return L2_DECAY
    # It adds the two if decaying equals doing that by hand, and differs from not decaying.
    decayed, by_hand, undecayed = (
        _Trial(config, decay).run(range(8), added) for decay, added in ((1, 0), (0, 1), (0, 0))
    )
    return L2_DECAY if (decayed - by_hand).norm() < 0.01 * (decayed - undecayed).norm() else DECOUPLED_DECAY


def require_exact_resume(config: OptimizerConfig) -> None:
    """Tries the optimiser on a toy model, with and without a pause in the middle."""
    if config.opt.lower() in FUSED:
        return
    whole = _Trial(config, 0.01).run(range(16))
    first = _Trial(config, 0.01)
    first.run(range(3))
    try:
        torch.save((first.model.state_dict(), optimizer_state(first.optimizer, first.names)), file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        second = _Trial(config, 0.01)
        second.model.load_state_dict(weights)
        load_optimizer_state(second.optimizer, second.names, state)
        exact = torch.equal(second.run(range(3, 16)), whole)
    except Exception:  # its state cannot be stored, or is not whole once loaded
        exact = False
    if not exact:
        raise ConfigError(
            f"opt={config.opt} keeps state that a checkpoint cannot restore, so an interrupted run would go on "
            "differently. Choose another, such as adamw, sgd, lamb or lion."
        )


# What the settings or the schedule decide anew at each start.
_SETTINGS = ("params", "param_names", "lr", "initial_lr", "lr_scale", "fused", "foreach", "capturable")


def optimizer_state(optimizer: torch.optim.Optimizer, names: dict[Any, str]) -> dict[str, Any]:
    """`names` gives each parameter's name. The keys are those of a checkpoint."""
    groups = optimizer.param_groups
    return {
        "optimizer": optimizer.state_dict()["state"],
        "parameter_names": [names[parameter] for group in groups for parameter in group["params"]],
        "group_steps": [group.get("step") for group in groups],
        "groups": [{key: value for key, value in group.items() if key not in _SETTINGS} for group in groups],
    }


def load_optimizer_state(optimizer: torch.optim.Optimizer, names: dict[Any, str], saved: dict[str, Any]) -> None:
    """State goes to the parameter of the same name. Checkpoints of release 0.1 have no names, and go by order."""
    now = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    then = saved.get("parameter_names", now)
    by_name = {then[index]: state for index, state in saved["optimizer"].items()}
    state = {index: by_name[name] for index, name in enumerate(now) if name in by_name}
    groups = optimizer.state_dict()["param_groups"]
    counted = [{} if step is None else {"step": step} for step in saved["group_steps"]]
    for group, values in zip(groups, saved.get("groups", counted)):
        group.update(values)
    optimizer.load_state_dict({"state": state, "param_groups": groups})


class _Trial:
    """The optimiser on a toy model, with made-up gradients."""

    def __init__(self, config: OptimizerConfig, decay: float) -> None:
        self._config = config
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Linear(4, 3))
        self.names = {parameter: name for name, parameter in self.model.named_parameters()}
        try:
            self.optimizer = create_optimizer_v2(
                self.model, config.opt, 0.01, decay, config.momentum, filter_bias_and_bn=False, **self._arguments()
            )
        except (ValueError, TypeError, AssertionError, ImportError, RuntimeError) as error:
            raise ConfigError(f"timm cannot set up opt={config.opt}: {first_line(error)}.") from error

    def run(self, steps: range, added_decay: float = 0.0) -> torch.Tensor:
        """Returns the weights after these steps."""
        for step in steps:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(step)  # as a run does
                for parameter in self.model.parameters():
                    parameter.grad = 0.1 * torch.randn_like(parameter) + added_decay * parameter.detach()
                try:
                    self.optimizer.step()
                except Exception as error:  # each has its own way to ask for a closure, a GPU or second derivatives
                    reason = first_line(error)
                    raise ConfigError(f"opt={self._config.opt} cannot step from gradients alone: {reason}.") from error
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def _arguments(self) -> dict[str, Any]:
        return {key: value for key, value in self._config.opt_kwargs.items() if key not in ("fused", "capturable")}
