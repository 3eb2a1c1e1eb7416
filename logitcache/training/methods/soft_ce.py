"""Cross-entropy with the softened teacher: the gradients of `kl`, with the teacher's entropy added to the loss."""

from torch import Tensor, nn

from logitcache.targets.topk_softmax import soften
from logitcache.training.method import LossInput, Objective


class SoftCrossEntropy(Objective):
    def logit_loss(self, given: LossInput) -> Tensor:
        target = soften(given.teacher, self.temperature).exp()
        return self.temperature**2 * nn.functional.cross_entropy(
            given.logits / self.temperature, target, reduction="none"
        )
