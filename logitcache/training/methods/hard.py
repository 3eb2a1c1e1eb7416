"""The teacher's top class as a label (DeiT; Touvron et al., 2021). The temperature plays no part."""

from torch import Tensor, nn

from logitcache.training.methods.parts.contract import LossInput, Objective


class Hard(Objective):
    uses_distillation_head = True

    def logit_loss(self, given: LossInput) -> Tensor:
        return nn.functional.cross_entropy(given.logits, given.teacher.argmax(1), reduction="none")

    def tag_loss(self, given: LossInput) -> Tensor:
        tags = (given.teacher > 0).float()
        return nn.functional.binary_cross_entropy_with_logits(given.logits, tags, reduction="none").sum(1)
