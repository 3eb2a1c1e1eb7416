"""The extra objectives, against slow and obvious versions."""

import copy
import itertools
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from support import STUDENT, TINY, cli, log_lines, make_transformer
from torch import cosine_similarity

import logitcache
from logitcache.models import hooks
from logitcache.models.model import Model
from logitcache.models.output_kinds import FEATURES
from logitcache.targets.kind import TeacherOutput
from logitcache.training import methods
from logitcache.training.methods.parts.contract import Setup
from logitcache.training.step.student_loss import StudentLoss


def wrapped(module, size=32, **more):
    return Model(module, "model", (size, size), (0,) * 3, (1,) * 3, **more)


def made(name, **arguments):
    """An objective, and a context of six views for it."""
    torch.manual_seed(0)
    module = timm.create_model("resnet10t", num_classes=0, **TINY)
    objective = methods.create(
        "extra_objectives", name, arguments, Setup(wrapped(module, output=FEATURES), embedding_size=10)
    )
    images, twins = torch.randn(2, 6, 3, 32, 32)
    context = SimpleNamespace(
        student=module, batch=range(6), images=images, twins=twins, teacher=TeacherOutput(None, torch.randn(6, 10))
    )
    context.features = lambda others: module(images if others is None else others)
    return objective, context


def total(method, context):
    return sum(method.losses(context).values())


def info_nce(query, positive, negatives, temperature):
    scores = [math.exp(cosine_similarity(query, key, 0).item() / temperature) for key in (positive, *negatives)]
    return -math.log(scores[0] / sum(scores))


def test_embedding():
    for loss, slow in [
        ("cosine", lambda s, t: 1 - s @ t / s.norm() / t.norm()),
        ("mse", lambda s, t: sum((s - t) ** 2) / 10),
    ]:
        objective, context = made("embeddings", loss=loss)
        pairs = zip(objective.projection(context.features(None)), context.teacher.embeddings)
        assert total(objective, context).tolist() == pytest.approx([slow(s, t).item() for s, t in pairs], rel=1e-4)


@pytest.mark.parametrize("length", [0, 8])
def test_contrastive(length):
    objective, context = made("contrastive", queue=length, temperature=0.3)
    queue = list(objective.queue.keys.clone())
    for _ in range(3):
        keys = list(torch.randn(6, 10))
        context.teacher, queries = TeacherOutput(None, torch.stack(keys)), objective.projection(context.features(None))
        slow = [info_nce(q, keys[n], keys[:n] + keys[n + 1 :] + queue, 0.3) for n, q in enumerate(queries)]
        assert total(objective, context).tolist() == pytest.approx(slow, rel=1e-4)
        queue = (keys + queue)[:length]


def test_simclr():
    objective, context = made("simclr", temperature=0.3)
    z = [*objective.projection(context.features(None)), *objective.projection(context.features(context.twins))]
    slow = [info_nce(z[n], z[(n + 6) % 12], [z[m] for m in range(12) if m % 6 != n % 6], 0.3) for n in range(12)]
    assert total(objective, context).mean().item() == pytest.approx(sum(slow) / 12, rel=1e-4)


def test_moco():
    objective, context = made("moco", momentum=0.75, queue=9)
    fast = torch.nn.Sequential(context.student, objective.projection)
    slow, queue = copy.deepcopy(fast).eval(), list(objective.queue.keys.clone())
    for _ in range(3):
        for ours, theirs in zip(slow.state_dict().values(), fast.state_dict().values()):
            ours.copy_(0.75 * ours + 0.25 * theirs)
        objective.train().update(context.student)
        keys = list(slow(context.twins))
        expected = [info_nce(query, key, queue, 0.07) for query, key in zip(fast(context.images), keys)]
        assert total(objective, context).tolist() == pytest.approx(expected, rel=1e-3, abs=1e-5)
        queue = (keys + queue)[:9]
        for parameter in fast.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)


def vit(width, depth=2, **more):
    return timm.create_model("test_vit", img_size=32, patch_size=8, embed_dim=width, depth=depth, **more)


def swin(width, depths=(2, 2)):
    shape = {"img_size": 32, "window_size": 4, "depths": depths, "num_heads": (2, 2), "embed_dim": width}
    return timm.create_model("swin_tiny_patch4_window7_224", **shape)


def hugging_face_vit():
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    network = transformers.ViTForImageClassification(transformers.ViTConfig(initializer_range=0.3, **shape))
    return logitcache.models.formats.hugging_face.Network(network, True)


def relation(student, teacher, **arguments):
    return methods.create("extra_objectives", "relation", arguments, Setup(wrapped(student), teacher=wrapped(teacher)))


def by_hand(network, images):
    """Q, K, V and the output of the first block, with no hooks."""
    if hasattr(network, "blocks"):
        tokens, block = network._pos_embed(network.patch_embed(images)), network.blocks[0]
        return block.attn.qkv(block.norm1(tokens)).chunk(3, -1), block(tokens)
    if hasattr(network, "layers"):
        grid, block = network.patch_embed(images), network.layers[0].blocks[0]
        windows = timm.models.swin_transformer.window_partition(block.norm1(grid), (4, 4)).flatten(1, 2)
        return block.attn.qkv(windows).chunk(3, -1), block(grid).flatten(1, 2)
    states = network.network(images, output_hidden_states=True).hidden_states
    norm = next(layer for name, layer in network.named_modules() if name.endswith("layernorm_before"))
    linears = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)][:3]
    return [layer(norm(states[0])) for layer in linears], states[1]


@pytest.mark.parametrize(
    "pair", [lambda: (vit(16), vit(24, 3)), lambda: (swin(8), swin(12)), lambda: (vit(16), hugging_face_vit())]
)
def test_relation(pair):
    torch.manual_seed(0)
    networks, images = pair(), torch.randn(2, 3, 32, 32)
    for name, parameter in itertools.chain(*(network.named_parameters() for network in networks)):
        parameter.data *= 10 if "qkv" in name else 1
    (ours, hidden), (theirs, taught) = (by_hand(network.eval(), images) for network in networks)
    entropies = []
    for a, b, window, group in itertools.product(range(3), range(3), range(len(ours[0])), range(2)):
        parts = [(x[a][window].chunk(2, 1)[group], x[b][window].chunk(2, 1)[group]) for x in (ours, theirs)]
        s, t = ((first @ second.T / math.sqrt(first.shape[1])).softmax(1) for first, second in parts)
        entropies.append(-(t * s.log()).sum(1).mean())
    s, t = (cosine_similarity(tokens[:, :, None], tokens[:, None], -1) for tokens in (hidden, taught))
    for weights, slow in [
        ({"hidden": 0}, torch.stack(entropies).mean()),
        ({"attention": 0, "hidden": 3}, 3 * ((s - t) ** 2).mean()),
    ]:
        objective = relation(*networks, layers=[[0, 0]], groups=2, **weights)
        with (
            hooks.watching(networks[0], objective.student_layers) as seen,
            hooks.watching(networks[1], objective.teacher_layers) as said,
        ):
            [network(images) for network in networks]
        context = SimpleNamespace(
            images=images, layers=seen, teacher=TeacherOutput(None, None, {n: x[1] for n, x in said.items()})
        )
        assert total(objective, context).item() == pytest.approx(slow.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("pair", "arguments", "words"),
    [
        (lambda: (vit(16, reg_tokens=1), vit(16)), {}, "18 tokens.*17 tokens.*--img-size"),
        (lambda: (swin(8), swin(8)), {"layers": [[0, 3]]}, "64 tokens in windows of 16.*16 tokens"),
        (lambda: (swin(8), swin(8)), {"layers": [[0, 1]]}, "shifted"),
        (lambda: (vit(16), vit(24)), {"groups": 3}, "must divide"),
        (lambda: (vit(16), vit(16)), {"layers": [[2, 0]]}, "layers 0 to 1"),
        (lambda: (timm.create_model("test_resnet"), vit(16)), {}, "no attention"),
        (lambda: (vit(16), vit(16)), {"grops": 1}, "Did you mean 'groups'"),
    ],
)
def test_relation_refusals(pair, arguments, words):
    with pytest.raises(logitcache.ConfigError, match=words):
        relation(*pair(), **arguments)


def test_relation_is_live_and_the_same_in_micro_batches(project):
    make_transformer("big", 24), make_transformer("small", 16)
    common = ["distill", "-c", "relation", "--student", "small", "--epochs", "1"]
    assert "--live" in cli(*common, status=2).stderr
    live = [*common, "--live", "--teacher", "big", "--data", "data"]
    for name, setting in (("a", "micro_batch=3"), ("b", "micro_batch=8"), ("c", "extra_objectives.relation=0")):
        cli(*live, "--output", name, "--set", setting)
    a, b, c = (log_lines(name)[0]["loss"] for name in "abc")
    assert a == pytest.approx(b, rel=1e-4) and a > c + 2
    assert list(log_lines("a")[0]["losses"]) == ["kl", "relation.attention", "relation.hidden"]


def test_twins_show_the_same_images_otherwise_augmented(project, monkeypatch):
    batches, forward = [], StudentLoss.forward
    monkeypatch.setattr(StudentLoss, "forward", lambda self, batch, t: batches.append(batch) or forward(self, batch, t))
    for n, path in enumerate(Path("val").rglob("*.*")):
        path.rename(f"data/loose{n}{path.suffix}")
    cli(
        "train",
        "-c",
        "simclr",
        "--model",
        "resnet10t",
        *STUDENT,
        "--data",
        "data",
        "--epochs",
        "1",
        "--set",
        "grayscale_prob=0",
    )
    first, second = (torch.cat(specs).float() for specs in zip(*((b.images, b.other_images[-1]) for b in batches)))
    assert len(torch.cat([batch.samples for batch in batches]).unique()) == 49
    assert (first != second).flatten(1).any(1).all()
    assert (first.mean((2, 3)).argmax(1) == second.mean((2, 3)).argmax(1)).float().mean() > 0.9


def test_weights_add_up_and_the_auxiliary_head_is_taught_like_the_main_one(project, monkeypatch):
    cli("save", "-c", "embeddings", "--teacher", "teacher", "--data", "data", "--cache", "new", "--epochs", "1")
    checked, forward = [], StudentLoss.forward

    def watched(self, batch, teacher):
        with hooks.watching(self.student, ["layer3", "fc"]) as seen:
            loss, parts, logits = output = forward(self, batch, teacher)
        aux = self.extras["auxiliary"]
        inner = aux.head(aux.hidden(seen["layer3"][1].flatten(2).mT).mean(1))
        kl = [
            torch.nn.functional.kl_div(z.log_softmax(1), teacher.log_probs.softmax(1), reduction="batchmean")
            for z in (logits, inner)
        ]
        cosine = cosine_similarity(self.extras["embeddings"].projection(seen["fc"][0]), batch.embeddings()).mean()
        checked.append(loss.item() == pytest.approx((kl[0] + 0.4 * kl[1] + 3 * (1 - cosine)).item(), rel=1e-4))
        named = {"kl": kl[0], "auxiliary": 0.4 * kl[1], "embeddings": 3 * (1 - cosine)}
        torch.testing.assert_close(parts, named, rtol=1e-3, atol=1e-5)
        return output

    monkeypatch.setattr(StudentLoss, "forward", watched)
    options = ["-c", "auxiliary", "--set", "extra_objectives.embeddings=3", "--temperature", "1", "--cache", "new"]
    cli("distill", "--student", "resnet10t", *STUDENT, *options, "--epochs", "1", "--output", "run")
    (line,) = log_lines("run")
    assert list(line["losses"]) == ["kl", "auxiliary", "embeddings"]
    assert sum(line["losses"].values()) == pytest.approx(line["loss"], rel=1e-5)
    assert checked == [True] * 5 and timm.create_model("local-dir:run/model", pretrained=True).num_classes == 3


@pytest.mark.parametrize(
    "network", [lambda: vit(16, 4), lambda: swin(8), lambda: timm.create_model("test_efficientnet")]
)
def test_the_auxiliary_head_finds_a_layer(network):
    module, images = network(), torch.randn(2, 3, 32, 32)
    objective = methods.create("extra_objectives", "auxiliary", {}, Setup(wrapped(module, classes=list("abc"))))
    with hooks.watching(module, objective.student_layers) as seen:
        module(images)
    assert total(objective, SimpleNamespace(layers=seen, loss_of_logits=lambda logits, _: logits)).shape == (2, 3)


def test_bad_extra_objectives_name_the_cause(project):
    for setting, words in [
        ("embeding=1", "Did you mean 'embeddings'"),
        ("auxiliary=-1", "0 or more"),
        ("auxiliary.layer=layr3", "Did you mean 'layer3'"),
        ("moco.queue=0", "Bad value for 'queue'"),
    ]:
        assert (
            words
            in cli(
                "distill", "--student", "resnet10t", *STUDENT, "--set", f"extra_objectives.{setting}", status=2
            ).stderr
        )
