"""A frozen backbone with a linear head on its normalised embedding: a zero-shot teacher, or a probe."""

import torch
from torch import Tensor, nn


class CosineHead(nn.Module):
    """From the backbone's own embedding to logits. `projection` leads into the space that CLIP shares with text."""

    def __init__(self, weight: Tensor, bias: Tensor, projection: Tensor | None = None) -> None:
        super().__init__()
        self.projection = nn.Identity() if projection is None else _linear(projection, None)
        self.linear = _linear(weight, bias)

    def unit(self, embeddings: Tensor) -> Tensor:
        """What the linear layer sees."""
        return nn.functional.normalize(self.projection(embeddings.float()), dim=1)

    def forward(self, embeddings: Tensor) -> Tensor:
        # The logits are cosines times about 100, and 16 bits would round away the differences between classes.
        with torch.autocast(embeddings.device.type, enabled=False):
            return self.linear(self.unit(embeddings))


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
