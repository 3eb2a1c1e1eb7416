"""Decoupled distillation (Zhao et al., 2022): the label against the rest, and the rest among themselves."""

import torch
from torch import Tensor

from logitcache.config.settings import Settings
from logitcache.targets.topk_softmax import IMPOSSIBLE, soften
from logitcache.training.methods.parts.contract import LossInput, Objective


def _split(log_probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities of (label, not label), and of the other classes given that it is not the label."""
    others = log_probs.scatter(1, labels, 2 * IMPOSSIBLE)
    rest = others.logsumexp(1, keepdim=True)
    return torch.cat([log_probs.gather(1, labels), rest], 1), others - rest


class Decoupled(Objective):
    class Config(Settings):
        alpha: float = 1.0
        """Weight of the label against the rest."""
        beta: float = 2.0
        """Weight of the rest among themselves."""

    def logit_loss(self, given: LossInput) -> Tensor:
        teacher = soften(given.teacher, self.temperature)
        student = (given.logits / self.temperature).log_softmax(1)

        def loss(labels: Tensor) -> Tensor:
            labels = torch.where(labels >= 0, labels, teacher.argmax(1))[:, None]  # unlabelled: the teacher's choice
            pairs = zip(_split(teacher, labels), _split(student, labels))
            target, others = ((t.exp() * (t - s)).sum(1) for t, s in pairs)
            return self.config.alpha * target + self.config.beta * others

        batch = given.batch
        return self.temperature**2 * torch.lerp(loss(batch.partner_labels), loss(batch.labels), batch.mix_ratio)
