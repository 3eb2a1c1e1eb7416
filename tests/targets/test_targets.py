"""Targets from records, and the objectives on them, against slow and obvious versions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import cli, make_teacher, plain_timm, views

import logitcache
from logitcache import plugins
from logitcache.targets import Targets, topk_softmax
from logitcache.targets.kind import TargetSpec, TeacherOutput
from logitcache.training import objectives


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
    cli("save", "--teacher", "wide", "--unlabelled", "val", "--cache", "new", "--epochs", "1")
    records, (images, target) = logitcache.Cache("new").records(0), views("new", 0)
    assert records.indices.dtype == np.int32 and records.indices.max() > 32_767 and records.indices.min() >= 0
    assert torch.equal(target.argmax(1), plain_timm("wide", images).argmax(1))
    torch.testing.assert_close(target.sum(1), torch.ones(12), atol=1e-3, rtol=0)
    (batch,) = logitcache.Cache("new").loader(0)
    assert not torch.allclose(batch.soft_targets(4), batch.soft_targets(4, tail="flat"))


def kl(p, q):
    return (p * (p / q).log()).sum()


def reference(name, student, teacher, batch, temperature):
    ys, yt = (student / temperature).softmax(1), (teacher / temperature).softmax(1)
    if name == "hard":
        return -student.log_softmax(1)[range(len(ys)), teacher.argmax(1)].mean()
    if name == "dist":
        rows, columns = (np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(s, t)]) for s, t in ((ys, yt), (ys.T, yt.T)))
        return temperature**2 * (2 * (1 - rows) + 3 * (1 - columns))
    total = 0
    for s, t, label, partner, ratio in zip(ys, yt, batch.labels, batch.partner_labels, batch.mix_ratio):
        if name != "dkd":
            total += kl(t, s) if name == "kl" else -(t * s.log()).sum()
            continue
        for y, share in ((label, ratio), (partner, 1 - ratio)):
            y = y if y >= 0 else t.argmax()
            rest = torch.arange(len(t)) != y
            binary = kl(torch.stack([t[y], 1 - t[y]]), torch.stack([s[y], 1 - s[y]]))
            total += share * (2 * binary + 3 * kl(t[rest] / t[rest].sum(), s[rest] / s[rest].sum()))
    return temperature**2 * total / len(ys)


def lesson(student, teacher):
    labels = torch.arange(8) % (student.shape[1] + 1) - 1
    batch = SimpleNamespace(labels=labels, partner_labels=labels.roll(3), mix_ratio=torch.rand(8))
    return objectives.Lesson(student, teacher.log_softmax(1).clamp(min=topk_softmax.IMPOSSIBLE), batch)


@pytest.mark.parametrize("name", plugins.names(objectives.__name__))
def test_objectives_equal_their_formulas(name):
    given = lesson(2 * torch.randn(8, 5), 2 * torch.randn(8, 5))
    arguments = {"dist": {"beta": 2, "gamma": 3}, "dkd": {"alpha": 2, "beta": 3}}.get(name, {})
    loss = objectives.create(name, 3.0, arguments)(given).mean().item()
    assert loss == pytest.approx(float(reference(name, given.logits, given.teacher, given.batch, 3.0)), rel=1e-4)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("name", plugins.names(objectives.__name__))
def test_objectives_stay_finite_for_a_saturated_teacher(name, classes):
    student = torch.randn(8, classes, requires_grad=True)
    loss = objectives.create(name, 1.0, {})(lesson(student, 1e6 * torch.randn(8, classes))).mean()
    loss.backward()
    assert 0 < loss < 50 and student.grad.isfinite().all() and student.grad.any()
