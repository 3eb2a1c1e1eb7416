"""Cross-entropy with the softened teacher: the gradients of `kl`, with the teacher's entropy added to the loss."""

from torch import Tensor, nn

from logitcache.targets import topk_sigmoid
from logitcache.targets.topk_softmax import soften
from logitcache.training.methods.parts.contract import LossInput, Objective


class SoftCrossEntropy(Objective):
    def logit_loss(self, given: LossInput) -> Tensor:
        target = soften(given.teacher, self.temperature).exp()
        return self.temperature**2 * nn.functional.cross_entropy(
            given.logits / self.temperature, target, reduction="none"
        )

    def tag_loss(self, given: LossInput) -> Tensor:
        target = topk_sigmoid.soften(given.teacher, self.temperature).sigmoid()
        each = nn.functional.binary_cross_entropy_with_logits(given.logits / self.temperature, target, reduction="none")
        return self.temperature**2 * each.sum(1)
