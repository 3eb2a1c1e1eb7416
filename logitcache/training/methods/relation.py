"""Relations among a transformer's tokens (MiniViT; Zhang et al., 2022). Widths may differ, token counts may not."""

import itertools
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from logitcache.config.fields import Amount, Count
from logitcache.config.settings import Settings
from logitcache.errors import ConfigError
from logitcache.models import hooks
from logitcache.models.model import Model
from logitcache.training.methods.parts.contract import Losses, Method, Setup, StepContext

_PROJECTIONS = (("qkv",), ("query", "key", "value"), ("q_proj", "k_proj", "v_proj"))


class _Layer(NamedTuple):
    block: str
    projections: tuple[str, ...]
    shift: tuple[int, ...]  # of a Swin block's windows

    def read(self, outputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Q, K and V as [windows, tokens, 3 × width], and the block's output as [B, tokens, width]."""
        qkv = torch.cat([outputs[name] for name in self.projections], -1)
        return qkv.float(), outputs[self.block].flatten(1, -2).float()


def attention_loss(student: Tensor, teacher: Tensor, groups: int) -> Tensor:
    def relations(qkv: Tensor) -> list[Tensor]:
        parts = qkv.unflatten(-1, (3, groups, -1)).permute(2, 0, 3, 1, 4)  # [3, windows, groups, tokens, d]
        return [a @ b.mT * a.shape[-1] ** -0.5 for a, b in itertools.product(parts, parts)]

    pairs = zip(relations(student), relations(teacher))
    return torch.stack([-(t.softmax(-1) * s.log_softmax(-1)).sum(-1).mean() for s, t in pairs]).mean()


def hidden_loss(student: Tensor, teacher: Tensor) -> Tensor:
    student, teacher = (nn.functional.normalize(tokens, dim=-1) for tokens in (student, teacher))
    return (student @ student.mT - teacher @ teacher.mT).square().mean()


class Relation(Method):
    class Config(Settings):
        layers: Annotated[tuple[tuple[int, int], ...], Field(min_length=1)] = ((-1, -1),)  # (student's, teacher's)
        groups: Count = 1
        attention: Amount = 1.0
        hidden: Amount = 1.0

    needs = ("live",)

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        assert setup.teacher
        if not config.attention and not config.hidden:
            raise ConfigError("In extra_objectives.relation, attention and hidden are both 0. Give one a weight.")
        models = (setup.student, setup.teacher)
        self._chosen = [_choose(model, numbers) for model, numbers in zip(models, zip(*config.layers))]
        self.student_layers, self.teacher_layers = names = [
            sorted({name for layer in layers for name in (layer.block, *layer.projections)}) for layers in self._chosen
        ]
        samples = [{name: out for name, (_, out) in hooks.sample(*pair).items()} for pair in zip(models, names)]
        for model, wanted, outputs in zip(models, names, samples):
            if len(outputs) < len(wanted):
                raise ConfigError(f"{model.name} computes Q, K and V where hooks cannot see them. Use a ViT or a Swin.")
        self._loss(*samples)

    def losses(self, context: StepContext) -> Losses:
        with torch.autocast(context.images.device.type, enabled=False):
            return self._loss({name: out for name, (_, out) in context.layers.items()}, dict(context.teacher.layers))

    def _loss(self, student: dict[str, Tensor], teacher: dict[str, Tensor]) -> Losses:
        given = self.config
        parts: dict[str, list[Tensor]] = {"attention": [], "hidden": []}
        for numbers, ours, theirs in zip(given.layers, *self._chosen):
            qkv, hidden = ours.read(student)
            taught_qkv, taught_hidden = (tensor.to(qkv.device) for tensor in theirs.read(teacher))
            tokens = [
                f"{h.shape[1]} tokens" + f" in windows of {q.shape[1]}" * (q.shape[1] != h.shape[1])
                for q, h in ((qkv, hidden), (taught_qkv, taught_hidden))
            ]
            if tokens[0] != tokens[1]:
                raise ConfigError(
                    f"The student's layer {numbers[0]} has {tokens[0]}, and the teacher's layer {numbers[1]} has "
                    f"{tokens[1]}. Give the student an --img-size with the teacher's grid of patches, and the same "
                    "class tokens and windows; or pair other layers in extra_objectives.relation.layers."
                )
            if ours.shift != theirs.shift:
                raise ConfigError(f"Of the layers {list(numbers)}, one has shifted windows. Pair it with another such.")
            if any(width % (3 * given.groups) for width in (qkv.shape[-1], taught_qkv.shape[-1])):
                raise ConfigError(
                    f"extra_objectives.relation.groups={given.groups} must divide both widths, "
                    f"{qkv.shape[-1] // 3} and {taught_qkv.shape[-1] // 3}."
                )
            if given.attention:
                parts["attention"].append(given.attention * attention_loss(qkv, taught_qkv, given.groups))
            if given.hidden:
                parts["hidden"].append(given.hidden * hidden_loss(hidden, taught_hidden))
        return {name: torch.stack(losses).mean() for name, losses in parts.items() if losses}


def _choose(model: Model, numbers: tuple[int, ...]) -> list[_Layer]:
    modules, layers = dict(model.module.named_modules()), []
    for name, module in modules.items():
        for parts in _PROJECTIONS:
            if all(isinstance(getattr(module, part, None), nn.Linear) for part in parts):
                # Its block is the nearest module around it that is an item of a list.
                path = name.split(".")
                ends = [end for end, step in enumerate(path, 1) if step.isdecimal()]
                block = ".".join(path[: max(ends, default=len(path))])
                shift = getattr(modules[block], "shift_size", ())
                shift = tuple(filter(None, shift if isinstance(shift, tuple | list) else (shift, shift)))
                layers.append(_Layer(block, tuple(f"{name}.{part}" for part in parts), shift))
    if not layers:
        raise ConfigError(f"{model.name} has no attention layers, which 'relation' needs. Use a ViT or a Swin.")
    if not all(-len(layers) <= number < len(layers) for number in numbers):
        raise ConfigError(
            f"{model.name} has the layers 0 to {len(layers) - 1}. Change extra_objectives.relation.layers."
        )
    return [layers[number] for number in numbers]
