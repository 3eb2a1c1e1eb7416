"""The Markov chain over widths that DMCP learns (Guo et al., 2020).

Each width is split into groups. The first always stays. If a group stays, the next does with the chance sigmoid(alpha).
"""

import numpy as np
import torch
from torch import Tensor, nn

from logitcache.models.narrowing.channels import Channels
from logitcache.models.narrowing.coupling import FIXED
from logitcache.training.methods.parts.budget import FLOOR

GROUPS = 10
BUDGET_WEIGHT = 0.1
MOMENTUM = 0.9


def group_ends(channels: Channels) -> np.ndarray:
    """[widths, GROUPS]: the channels up to and with each group. A narrow layer has some empty groups."""
    return np.stack([channels.rounded((group + 1) / GROUPS) for group in range(GROUPS)], 1)


class WidthChain(nn.Module):
    alpha: Tensor  # [widths, GROUPS - 1]
    velocity: Tensor
    shares: Tensor  # [widths, GROUPS]: each group's share of its width
    costs: Tensor  # `Channels.cost_matrix`, in budgets
    gate_groups: Tensor  # for each channel that a weight sums over: its group, as an index into a flattened table

    def __init__(self, channels: Channels, budget: float) -> None:
        super().__init__()
        self.ends = group_ends(channels)
        shares = np.diff(self.ends, prepend=0) / channels.full[:, None]
        indices = []
        for name, dim in channels.summed.items():
            widths, positions = channels.positions(name, dim)
            groups = (positions[:, None] >= self.ends[widths]).sum(1)
            indices.append(np.where(widths == FIXED, 0, widths * GROUPS + groups))  # a first group always stays
        self._gate_sizes = [len(each) for each in indices]
        self.register_buffer("alpha", torch.zeros(len(shares), GROUPS - 1))
        self.register_buffer("velocity", torch.zeros_like(self.alpha))
        self.register_buffer("shares", torch.from_numpy(shares).float(), persistent=False)
        self.register_buffer("costs", torch.from_numpy(channels.cost_matrix / budget).float(), persistent=False)
        self.register_buffer("gate_groups", torch.from_numpy(np.concatenate(indices)), persistent=False)
        self._start_at_budget()

    def _start_at_budget(self) -> None:
        """From below, the budget loss would widen the dearest layers most, and a short search cannot undo that."""
        later = torch.arange(GROUPS - 1, 0, -1).log().expand_as(self.alpha)  # these make every width as likely
        low, high = -10.0, 10.0
        for _ in range(30):
            shift = (low + high) / 2
            if self.expected_cost(later + shift) < (1 + FLOOR) / 2:
                low = shift
            else:
                high = shift
        self.alpha.copy_(later + low)

    @property
    def has_learnt(self) -> bool:
        return bool(self.velocity.any())

    def chances(self, alpha: Tensor) -> Tensor:
        """[widths, GROUPS]: the chance that each group stays. An empty group takes no part in the chain."""
        steps = nn.functional.logsigmoid(alpha) * (self.shares[:, 1:] > 0)
        return nn.functional.pad(steps, (1, 0)).cumsum(1).exp()

    def expected_shares(self, alpha: Tensor) -> Tensor:
        return (self.chances(alpha) * self.shares).sum(1)

    def expected_cost(self, alpha: Tensor) -> Tensor:
        """In budgets."""
        shares = nn.functional.pad(self.expected_shares(alpha), (0, 1), value=1)
        return shares @ self.costs @ shares

    def gates(self, groups: Tensor) -> list[Tensor]:
        """From a value for each group to the gates of `Channels.run_gated`."""
        return list(groups.flatten().index_select(0, self.gate_groups).split(self._gate_sizes))

    def learn(self, gradient: Tensor, rate: float) -> None:
        """One step of Nesterov's SGD on the task and budget losses. `gradient` is the former's, by the chances."""
        alpha = self.alpha.clone().requires_grad_()
        loss = (self.chances(alpha) * gradient).sum() + BUDGET_WEIGHT * budget_loss(self.expected_cost(alpha))
        (slope,) = torch.autograd.grad(loss, alpha)
        self.velocity.mul_(MOMENTUM).add_(slope)
        self.alpha.sub_(slope + MOMENTUM * self.velocity, alpha=rate)


def budget_loss(cost: Tensor) -> Tensor:
    """It is 0 from FLOOR to 1. Outside, it is the logarithm of the distance to the far end of that range."""
    distance = torch.where(cost < FLOOR, 1 - cost, torch.where(cost < 1, 1, cost - FLOOR))
    return distance.log()
