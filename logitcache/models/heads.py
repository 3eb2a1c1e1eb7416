"""A frozen backbone with a linear head on its normalised embedding: a zero-shot teacher, or a probe."""

import torch
from torch import Tensor, nn


class CosineHead(nn.Module):
    """From the backbone's own embedding to logits. `projection` leads into the space that CLIP shares with text.

    If there are more rows than `classes`, the last class has all the rest, and its logit is the highest of theirs.
    """

    def __init__(self, weight: Tensor, bias: Tensor, projection: Tensor | None = None, classes: int = 0) -> None:
        super().__init__()
        self.classes = classes or len(weight)
        self.projection = nn.Identity() if projection is None else _linear(projection, None)
        self.linear = _linear(weight, bias)

    def unit(self, embeddings: Tensor) -> Tensor:
        """What the linear layer sees."""
        return nn.functional.normalize(self.projection(embeddings.float()), dim=1)

    def with_rows(self, weight: Tensor, bias: Tensor) -> "CosineHead":
        return CosineHead(weight, bias, getattr(self.projection, "weight", None), self.classes)

    def by_row(self, by_class: Tensor) -> Tensor:
        return by_class[torch.arange(self.linear.out_features).clamp(max=self.classes - 1)]

    def forward(self, embeddings: Tensor) -> Tensor:
        # The logits are cosines times about 100, and 16 bits would round away the differences between classes.
        with torch.autocast(embeddings.device.type, enabled=False):
            logits = self.linear(self.unit(embeddings))
        if self.linear.out_features == self.classes:
            return logits
        return torch.cat([logits[:, : self.classes - 1], logits[:, self.classes - 1 :].amax(1, keepdim=True)], 1)


class HeadedBackbone(nn.Module):
    """Its embedding is the backbone's, so stored embeddings serve every head on that backbone."""

    def __init__(self, backbone: nn.Module, head: CosineHead) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().float().clone(memory_format=torch.contiguous_format))
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().float().clone())
    return layer
