"""What the loop's settings do."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import CLASSES, STUDENT, TINY, assert_same_weights, cli, distill, log_lines, make_images, make_teacher

import logitcache
from logitcache.config.recipe import DataFacts
from logitcache.models import students
from logitcache.runtime import processes
from logitcache.targets.kind import TeacherOutput
from logitcache.training import methods
from logitcache.training.methods.parts.contract import LossInput
from logitcache.training.step.drop_path import RampedDropPath
from logitcache.training.step.student_loss import StudentLoss
from logitcache.training.tasks.classification import class_weights

NO_BATCHNORM = {**TINY, "norm_layer": "groupnorm1"}


def weights(run):
    return load_file(Path(run, "model/model.safetensors"))


@pytest.fixture
def seen(monkeypatch):
    """(learner, batch, drop path rates) at each forward pass."""
    calls, forward = [], StudentLoss.forward

    def watched(self, batch, teacher):
        calls.append(
            (
                self,
                batch,
                [float(m.share * m.full_rate) for m in self.student.modules() if isinstance(m, RampedDropPath)],
            )
        )
        return forward(self, batch, teacher)

    monkeypatch.setattr(StudentLoss, "forward", watched)
    return calls


def test_accumulation_gives_the_same_step(project):
    for parts in (1, 3):
        distill(f"run{parts}", model_kwargs=NO_BATCHNORM, opt="sgd", grad_accum_steps=parts, label_weight=0.5)
    assert_same_weights("run1", "run3", 1e-5)


def test_the_live_teacher_is_the_reference_for_the_cache(project):
    cli("save", "--teacher", "teacher", "--data", "data", "--cache", "dense", "--epochs", "2")
    settings = {"model_kwargs": NO_BATCHNORM, "opt": "sgd", "img_size": 24}
    distill("cached", cache="dense", **settings)
    distill("live", live=True, teacher="teacher", data="data", **settings)
    assert "is complete" in cli("distill", "-c", "live/config.yaml").stderr
    distill("remembered", live=True, cache="dense", **settings)
    distill("other", cache="dense", seed=1, **settings)
    assert_same_weights("cached", "live", 2e-4)
    assert_same_weights("live", "remembered")
    assert (weights("cached")["fc.weight"] - weights("other")["fc.weight"]).abs().max() > 0.01


@pytest.mark.parametrize("name", list(methods.available("objective")))
def test_each_objective_learns(project, name):
    assert distill("run", objective=name, epochs=12, val="val", val_every=6, lr=0.02, label_weight=0.1).top1 > 90


@pytest.mark.parametrize(("label_weight", "split"), [(0, False), (1, True)])
def test_hard_labels_teach_the_distillation_head(project, seen, label_weight, split):
    small = {"depth": 1, "embed_dim": 12}
    distill(
        "run",
        "deit_tiny_distilled_patch16_224",
        model_kwargs=small,
        objective="hard",
        label_weight=label_weight,
        val="val",
    )
    assert seen[0][0].student.distilled_training is split


@pytest.mark.parametrize(
    ("sched", "last"), [("cosine", (0, 0.001)), ("none", (0.0399, 0.0401)), ("multistep", (3e-4, 5e-4))]
)
def test_warm_up_and_schedule_follow_the_scaled_rate(project, sched, last):
    distill("run", epochs=4, opt="sgd", lr_base=1.28, warmup_epochs=1, log_every=1, sched=sched)
    rates = [line["lr"] for line in log_lines("run")]
    assert rates[0] < 0.001 and rates[:5] == sorted(rates[:5]) and 0.03 < max(rates) < 0.0401
    assert last[0] < rates[-1] < last[1]


def test_clipping_bounds_the_update(project):
    settings = {"opt": "sgd", "momentum": 1e-9, "weight_decay": 0, "lr": 1, "student": "teacher", "model_kwargs": {}}
    distill("run", clip_grad=1e-4, **settings)
    moved = weights("run")["fc.weight"] - load_file("teacher/model.safetensors")["fc.weight"]
    assert 0 < moved.norm() <= 10 * 1e-4 and log_lines("run")[0]["grad_norm"] > 0.01


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_non_finite_step_is_skipped_and_spoils_nothing(project, monkeypatch, precision):
    calls, forward = [], StudentLoss.forward

    def poisoned(self, batch, teacher):
        calls.append(self.normalize.shift.clone())
        self.normalize.shift.copy_(calls[0] * (torch.nan if len(calls) == 3 else 1))
        return forward(self, batch, teacher)

    monkeypatch.setattr(StudentLoss, "forward", poisoned)
    distill("run", precision=precision, epochs=4 if precision == "fp16" else 1, log_every=1)
    skipped = [line["skipped_steps"] for line in log_lines("run")]
    assert skipped[2] == 1 and skipped[-1] == 0 and all(tensor.isfinite().all() for tensor in weights("run").values())


def test_a_diverged_run_stops_with_advice(project):
    with pytest.raises(logitcache.LogitcacheError, match="Lower the learning rate"):
        distill("run", opt="sgd", lr=1e30, epochs=20)


def test_the_moving_average_is_what_is_exported(project):
    distill("run", model_ema_decay=0.99)
    state = torch.load(max(Path("run/checkpoints").iterdir()))
    assert torch.equal(weights("run")["fc.weight"], state["model_ema"]["fc.weight"])
    assert not torch.equal(state["model"]["fc.weight"], state["model_ema"]["fc.weight"])


def test_drop_path_ramps_and_sizes_grow(project, seen):
    distill("run", drop_path=0.4, drop_path_ramp=True, start_size=16, epochs=4)
    assert [rates[-1] for *_, rates in seen] == pytest.approx(np.arange(20) / 20 * 0.4)
    assert [batch.images.shape[2] for _, batch, _ in seen] == [16] * 8 + [24] * 4 + [32] * 8


def test_freezing(project):
    before, settings = load_file("teacher/model.safetensors"), {"student": "teacher", "model_kwargs": {}}

    def changed(run):
        return {name for name, tensor in weights(run).items() if not torch.equal(tensor, before[name])}

    distill("head", freeze_epochs=2, **settings)
    distill("later", freeze_epochs=1, freeze_bn=False, **settings)
    distill("statistics", freeze_bn=True, layer_decay=0.5, **settings)
    assert changed("head") == {"fc.weight", "fc.bias"} and changed("later") == set(before)
    assert changed("statistics") == {name for name in before if "running" not in name and "tracked" not in name}


def test_layer_decay_slows_the_early_layers(project):
    before = load_file("teacher/model.safetensors")
    distill("run", "teacher", model_kwargs={}, layer_decay=0.1, weight_decay=0)
    moved = {name: (weights("run")[name] - before[name]).abs().max() for name in ("conv1.0.weight", "fc.weight")}
    assert moved["conv1.0.weight"] < moved["fc.weight"] / 100


@pytest.mark.parametrize("names", [["red", "cyan", "blue"], ["cyan", "red", "x", "y", "blue"]])
def test_head_rows_carry_over_by_name(empty, names):
    old = make_teacher("old", names)
    new = students.build(
        "old", CLASSES, logitcache.TrainConfig(model="old", data="."), DataFacts(37, 80, (1, 1), 0)
    ).module
    assert torch.equal(new.fc.weight[[0, 2]], old.fc.weight[[names.index("blue"), names.index("red")]])
    assert not any(torch.equal(new.fc.weight[1], row) for row in old.fc.weight)
    assert torch.equal(new.layer1[0].conv1.weight, old.layer1[0].conv1.weight)


def test_a_thin_strided_pointwise_convolution_trains_and_stays_the_same_function(project):
    def network():
        layers = [torch.nn.Conv2d(3, 3, 1, 2), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
        return torch.nn.Sequential(*layers)

    distill("run", trained := network(), model_kwargs={}, epochs=4)
    (plain := network()).load_state_dict(weights("run"))
    torch.testing.assert_close(plain(images := torch.randn(2, 3, 9, 8)), trained(images))


def test_class_weights_reach_the_teachers_loss(project, seen):
    labels, index = np.array([0, 0, 0, 1, -1]), {"a": 0, "b": 1}
    assert class_weights("balanced", labels, index, 2).tolist() == pytest.approx([2 / 3, 2])
    assert class_weights({"b": 5}, labels, index, 2).tolist() == pytest.approx([0.5, 2.5])
    distill("run", class_weights={"red": 0, "green": 0}, label_weight=1, epochs=1)
    learner, batch, _ = seen[0]
    teacher = batch.soft_targets().log()
    blue = batch.mix_ratio * (batch.labels == 0) + (1 - batch.mix_ratio) * (batch.partner_labels == 0)
    loss, _, logits = learner.eval()(batch, TeacherOutput(teacher))
    taught = learner.objective.logit_loss(LossInput(logits, teacher, batch))
    labelled = torch.nn.functional.cross_entropy(logits, torch.zeros(8).long(), reduction="none", label_smoothing=0.1)
    assert blue.any() and loss.item() == pytest.approx((37 / 13 * blue * (taught + labelled)).mean().item(), rel=1e-4)


@pytest.mark.parametrize("metric", ["balanced", "loss"])
def test_the_best_epoch_is_exported(project, metric):
    make_images("val", 9, seed=4, classes=["red"])  # most of these are not red, so learning makes the loss worse
    result = distill("run", val="val", epochs=8, eval_metric=metric, keep_best=1)
    values = [line[metric] for line in log_lines("run", "validation")]
    assert getattr(result, metric) == (min if metric == "loss" else max)(values) == values[result.best_epoch - 1]
    assert result.balanced == pytest.approx(np.mean(list(result.recall.values())))
    assert json.loads(Path("run/model/logitcache.json").read_text())["epoch"] == result.best_epoch
    assert cli("eval", "--model", "run", "--data", "val").json[metric] == pytest.approx(
        getattr(result, metric), abs=1e-4
    )


def test_validation_can_be_restricted_to_its_own_classes(project):
    Path("two").mkdir()
    Path("val/red").rename("two/green")
    plain, restricted = (
        cli("eval", "--model", "teacher", "--data", "two", "--set", f"restrict_classes={on}")
        for on in ("false", "true")
    )
    assert (plain.json["top1"], restricted.json["top1"]) == (0, 100)


def test_a_run_takes_more_epochs_and_another_batch_but_no_other_change(project):
    command = ["distill", "--student", "resnet10t", *STUDENT, "--epochs", "1", "--temperature", "2"]
    cli(*command)
    assert "is complete" in cli("distill", "-c", "runs/distill-resnet10t/config.yaml").stderr
    assert "temperature: was 2.0, now 3.0" in cli(*command, "--temperature", "3", status=2).stderr
    assert cli(*command, "--epochs", "2", "-b", "4").json["steps"] == 20
    assert "has 0.4, you gave 0.0" in cli(*command, "--set", "mixup=0", status=3).stderr
    Path("mine/model").mkdir(parents=True)
    assert "not part of a run" in cli(*command, "--output", "mine", status=2).stderr


def test_train_names_the_operations_that_can_change_a_label(project):
    said = cli(
        "train", "--model", "resnet10t", "--data", "data", *STUDENT, "--epochs", "1", "--set", "augment=strong"
    ).stderr
    assert "hflip, invert, solarize" in said and "-c gentle" in said


def test_a_starving_model_says_what_would_help(project, monkeypatch, capsys):
    monkeypatch.setattr("logitcache.training.loop.STARVING", 0)
    distill("run", epochs=30, decoded_mb=0, val_every=30)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "waits for views" in line]
    assert "-j" in line and "decoded_mb" in line and "views_per_decode=4" in line


def test_workers_and_threads_suit_the_machine():
    assert [processes.split_cores(cores, "cpu", None) for cores in (1, 2, 16, 128)] == [
        (0, 1),
        (0, 2),
        (2, 14),
        (16, 112),
    ]
    assert [processes.split_cores(cores, "cuda", None)[0] for cores in (1, 2, 16, 128)] == [1, 1, 15, 32]


class Unusual(torch.nn.Module):
    """An auxiliary output in training, a 3D convolution, and no linear layer."""

    def __init__(self):
        super().__init__()
        self.main, self.auxiliary = torch.nn.Conv3d(3, 3, 1), torch.nn.Conv2d(3, 3, 1)

    def forward(self, images):
        logits = self.main(images[:, :, None]).mean((2, 3, 4))
        return (logits, self.auxiliary(images).mean((2, 3))) if self.training else logits


def test_an_unusual_module_learns_in_its_main_output(project):
    assert distill("run", Unusual(), lr=0.1, epochs=8, val="val").top1 == 100
    with pytest.raises(logitcache.ConfigError, match="no linear head"):
        distill("frozen", Unusual(), freeze_epochs=1)
