"""KL divergence from the softened teacher (Hinton, Vinyals and Dean, 2015)."""

from torch import Tensor

from logitcache.targets import topk_sigmoid
from logitcache.targets.topk_softmax import soften
from logitcache.training.methods.parts.contract import LossInput, Objective


class KL(Objective):
    def logit_loss(self, given: LossInput) -> Tensor:
        teacher = soften(given.teacher, self.temperature)
        student = (given.logits / self.temperature).log_softmax(1)
        return self.temperature**2 * (teacher.exp() * (teacher - student)).sum(1)

    def tag_loss(self, given: LossInput) -> Tensor:
        teacher = topk_sigmoid.soften(given.teacher, self.temperature)
        return self.temperature**2 * topk_sigmoid.two_outcome_kl(teacher, given.logits / self.temperature).sum(1)
