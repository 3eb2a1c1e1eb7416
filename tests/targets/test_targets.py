"""Targets from records, against slow and obvious versions."""

import numpy as np
import pytest
import torch
from support import AS_RELEASED, cli, make_teacher, plain_timm, views

import logitcache
from logitcache.targets import Targets, topk_softmax
from logitcache.targets.kind import TargetSpec, TeacherOutput


def rebuilt(logits, topk, temperature=1.0, head=None, absent=()):
    kinds = Targets(TargetSpec(topk, logits.shape[1], absent, head=head))
    records = kinds.encode(TeacherOutput(logits.log_softmax(1)))
    return topk_softmax.soften(kinds.decode(records).log_probs, temperature).exp()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shaped", [False, True])
@pytest.mark.parametrize("scale", [0, 1, 30, 1e5])
@pytest.mark.parametrize(("classes", "topk"), [(2, 1), (2, 2), (10, 9), (10, 10), (40_000, 10)])
def test_targets_are_valid_distributions(classes, topk, scale, shaped):
    weight = torch.randn(classes, 6)
    logits = scale * torch.randn(16, 6) @ weight.T
    head = topk_softmax.unit_head(weight, torch.ones(classes, dtype=torch.bool)) if shaped else None
    for temperature in (0.05, 1, 4, 100):
        target = rebuilt(logits, topk, temperature, head)
        assert target.dtype == torch.float32 and (target >= 0).all()
        torch.testing.assert_close(target.sum(1), torch.ones(16), atol=1e-3, rtol=0)
    top = logits.softmax(1).topk(topk)
    torch.testing.assert_close(rebuilt(logits, topk, 1, head).gather(1, top.indices), top.values, atol=2e-3, rtol=0)


@pytest.mark.parametrize("temperature", [1, 4])
def test_flat_tail_spreads_the_true_left_out_mass(temperature):
    logits = 9 * torch.randn(64, 50, dtype=torch.float64)
    expected = []
    for probs in logits.softmax(1):
        kept = (probs >= probs.topk(20).values[-1]) & (probs.half() > 0)
        flat = torch.where(kept, probs.half().double(), probs[~kept].mean()) ** (1 / temperature)
        expected.append(flat / flat.sum())
    torch.testing.assert_close(
        rebuilt(logits.float(), 20, temperature).double(), torch.stack(expected), rtol=0.01, atol=1e-9
    )


def test_shaped_tail_follows_the_formula_and_is_nearer_the_teacher():
    weight = torch.randn(200, 12)
    logits, head = (
        0.8 * torch.randn(64, 12) @ weight.T,
        topk_softmax.unit_head(weight, torch.ones(200, dtype=torch.bool)),
    )
    similarity, expected = torch.tensor(head).double() @ torch.tensor(head).double().T, []
    for probs in logits.double().softmax(1):
        top, out = probs.argsort(descending=True).split([10, 190])
        excess = 0.7 * (probs[top].log() - probs[out].mean().log()) + 2.1
        guess = (
            similarity[out][:, top]
            @ torch.linalg.inv(similarity[top][:, top] + topk_softmax.RIDGE * torch.eye(10))
            @ excess
        )
        tail = 1 / (1 / (guess.softmax(0) * probs[out].sum()) + 1 / probs[top[-1]])
        expected.append(probs.index_put((out,), tail / tail.sum() * probs[out].sum()))
    torch.testing.assert_close(rebuilt(logits, 10, 1, head).double(), torch.stack(expected), rtol=0.02, atol=1e-8)
    for temperature in (1, 2, 4):
        dense = (logits / temperature).softmax(1)
        shaped, flat = ((dense * (dense / rebuilt(logits, 10, temperature, h)).log()).sum() for h in (head, None))
        assert shaped < 0.75 * flat


def test_absent_classes_get_no_mass_at_any_temperature():
    logits = torch.randn(8, 6).index_fill(1, torch.tensor([2]), -torch.inf)
    for head in (None, topk_softmax.unit_head(torch.randn(6, 3), torch.arange(6) != 2)):
        target = rebuilt(logits, 2, 1000, head, absent=[2])
        assert not target[:, 2].any() and (target[:, [0, 1, 3, 4, 5]] > 0.1).all()


def test_forty_thousand_classes_through_a_cache(project):
    make_teacher("wide", 40_000, sharpness=20)
    cli("save", "--teacher", "wide", "--unlabelled", "val", "--cache", "new", "--epochs", "1", *AS_RELEASED)
    records, (images, target) = logitcache.Cache("new").records(0), views("new", 0)
    assert records.indices.dtype == np.int32 and records.indices.max() > 32_767 and records.indices.min() >= 0
    assert torch.equal(target.argmax(1), plain_timm("wide", images).argmax(1))
    torch.testing.assert_close(target.sum(1), torch.ones(12), atol=1e-3, rtol=0)
    (batch,) = logitcache.Cache("new").loader(0)
    assert not torch.allclose(batch.soft_targets(4), batch.soft_targets(4, tail="flat"))
