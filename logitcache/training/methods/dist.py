"""DIST (Huang et al., 2022): correlate with the teacher across classes and across the batch."""

from torch import Tensor, nn

from logitcache.config.settings import Settings
from logitcache.targets.topk_softmax import soften
from logitcache.training.methods.parts.contract import LossInput, Objective


def _correlation(a: Tensor, b: Tensor, dim: int) -> Tensor:
    return nn.functional.cosine_similarity(a - a.mean(dim, keepdim=True), b - b.mean(dim, keepdim=True), dim)


class Dist(Objective):
    class Config(Settings):
        beta: float = 1.0
        """Weight of the correlation across classes."""
        gamma: float = 1.0
        """Weight of the correlation across the batch."""

    def logit_loss(self, given: LossInput) -> Tensor:
        teacher = soften(given.teacher, self.temperature).exp()
        student = (given.logits / self.temperature).softmax(1)
        rows, columns = _correlation(student, teacher, 1), _correlation(student, teacher, 0).mean()
        return self.temperature**2 * (self.config.beta * (1 - rows) + self.config.gamma * (1 - columns))
