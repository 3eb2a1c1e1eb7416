"""Multi-label data and teachers, and teachers with one logit, through every command."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tape
import torch
from PIL import Image
from support import STUDENT, assert_same_weights, cli, distill, log_lines, make_images, make_teacher, on_ranks, views
from tag_support import TAGS, make_tagged, tag_teacher

import logitcache as lc
from logitcache.cache.manifest import Manifest
from logitcache.models import loading, sigmoids

WHOLE = {"scale": (0.8, 1.0), "aa": None, "reprob": 0, "color_jitter": 0}  # views that keep every tag


def save(teacher=None, **settings):
    defaults = {"teacher": teacher or tag_teacher(), "data": "data", "epochs": 2, **WHOLE}
    return lc.save(lc.SaveConfig(**defaults | settings))


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Tagged pictures, a cache of them, and a student that has learnt from it."""
    root = tmp_path_factory.mktemp("tags")
    make_tagged(root / "data", 48)
    make_tagged(root / "val", 32, seed=1)
    save(data=root / "data", cache=root / "cache", epochs=4, topk=3)
    result = distill(
        root / "run", cache=root / "cache", val=root / "val", epochs=12, val_every=6, batch_size=16, lr=0.02
    )
    return root, result


@pytest.fixture
def student(built, empty):
    shutil.copytree(built[0], empty, dirs_exist_ok=True)
    return built[1]


def test_the_reader_gives_the_teachers_sigmoids_and_several_hot_labels(student):
    cache = lc.Cache()
    assert (cache.task, cache.classes, Manifest.read(Path("cache")).format) == ("multilabel", TAGS, 2)
    images, targets = views(cache, 1)
    expected = tag_teacher().module(images / 255).sigmoid().detach()  # with three of four stored, the mean is exact
    torch.testing.assert_close(targets, expected, atol=2e-3, rtol=0)
    records = cache.records(1)
    np.testing.assert_allclose(records.probs, expected.topk(3).values, atol=2e-3)
    np.testing.assert_allclose(np.exp(records.log_tail), expected.amin(1), atol=2e-3)
    truth = make_tagged("again", 48)
    for batch in cache.loader(0, 32):
        assert batch.labels.tolist() == [truth[cache.keys[n]] for n in batch.samples]
        assert batch.partner_labels.tolist() == [truth[cache.keys[n]] for n in batch.partners]
        torch.testing.assert_close(batch.soft_targets(4).logit() * 4, batch.soft_targets().logit(), atol=0.01, rtol=0)


def test_check_passes_and_notices_a_teacher_that_drifts(student):
    assert lc.check(lc.CheckConfig(teacher=tag_teacher(), all=True)).ok
    drifted = tag_teacher()
    drifted.module.register_forward_hook(lambda _, inputs, logits: logits.flip(0))  # the same for one picture
    assert [problem.kind for problem in lc.check(lc.CheckConfig(teacher=drifted)).problems] == ["different_targets"]


def test_the_student_learns_and_every_command_agrees_on_it(student):
    assert student.map > 80 and student.map == max(line["map"] for line in log_lines("run", "validation"))
    assert log_lines("run")[-1]["agreement"] > log_lines("run")[0]["agreement"]
    scored = cli("eval", "--model", "run", "--data", "val", "--predictions", "eval.csv").json
    for key in ("map", "f1", "thresholds", "average_precision"):
        assert scored[key] == pytest.approx(getattr(student, key))
    # On other images the thresholds stay the model's own.
    assert (
        cli("eval", "--model", "run", "--data", "data", "--set", "score_learnt=true").json["thresholds"]
        == student.thresholds
    )

    predictions = cli("predict", "--model", "run", "--data", "val", "--topk", "4").json["predictions"]
    cli("eval", "--model", "run", "--data", "val", "--predictions", "eval.csv", "--set", "score_learnt=true")
    by_eval = {row["path"]: row["prediction"] for row in rows_of("eval.csv")}
    for each in predictions:
        pairs = zip(each["classes"], each["probabilities"])
        assert each["tags"] == [name for name, value in pairs if value >= student.thresholds[name]]
        assert ("|".join(sorted(each["tags"])) or "[]") == by_eval[each["key"]]
    cli("predict", "--model", "run", "--data", "val", "--topk", "1", "--output", "p.csv")
    assert [row["tags"] for row in rows_of("p.csv")] == ["|".join(each["tags"]) or "[]" for each in predictions]


@pytest.mark.slow
def test_an_exported_file_keeps_the_task_and_the_thresholds(student):
    pytest.importorskip("onnxruntime")
    written = cli("export", "--model", "run", "--output", "tags.onnx", "--data", "val").json
    assert written["map"] == pytest.approx(student.map) == written["float_map"]
    comparing = ["compare", "--model", "tags.onnx", "--set", "timing_seconds=0.01"]
    compared = cli(*comparing, "--model", "run", "--data", "val").json  # only the run knows the near copies
    assert compared["ranked_by"] == "map" and compared["models"][0]["map"] == written["map"]
    shutil.copytree("val", "bare/val", ignore=shutil.ignore_patterns("*.csv"))
    Path("cache").rename("aside")
    assert cli(*comparing, "--data", "bare", "--teacher", "run").json["models"][0]["agreement"] == 100
    scored = cli("eval", "--model", "tags.onnx", "--data", "val").json
    own = cli("eval", "--model", "run", "--data", "val", "--set", "score_learnt=true").json
    assert scored["thresholds"] == student.thresholds and scored["f1"] == pytest.approx(own["f1"])


def test_inspect_finds_a_missing_tag_and_a_wrong_one(student):
    shutil.rmtree("cache")
    save(mix_prob=0)
    path = Path("data/labels.csv")
    path.write_text(
        path.read_text().replace("0-3.png,blue|green", "0-3.png,blue").replace("0-1.png,blue", "0-1.png,blue|red")
    )
    result = cli("inspect", "--html", "page.html", "--run", "run", "--to-label", "next.csv")
    assert result.json["task"] == "multilabel" and result.json["teacher_map"] > 95
    assert "2 image(s) have a new label" in cli("check", "--no-teacher").stderr
    first = {(row["path"], row["label"], row["suggestion"]) for row in rows_of("page.suspects.csv")[:2]}
    assert first == {("0-3.png", "blue", "add green"), ("0-1.png", "blue|red", "remove red")}
    assert "average precision" in Path("page.html").read_text() and len(rows_of("next.csv")) == 48


def test_a_trained_model_teaches_tags_on_unlabelled_images(student):
    trained = cli(
        "train", "--model", "run", "--data", "data", "--val", "val", "-b", "16", "--epochs", "1", "--output", "own"
    )
    assert trained.json["map"] > 80 and "eval_metric: map" in Path("own/config.yaml").read_text()
    cli("save", "--teacher", "own", "--unlabelled", "data", "--cache", "bare", "--epochs", "1")
    assert lc.Cache("bare").task == "multilabel" and (next(iter(lc.Cache("bare").loader())).labels == -1).all()
    Path("val/labels.csv").unlink()
    result = distill("second", student="run", cache="bare", val="val", epochs=1, lr=1e-4, freeze_bn=True)
    assert result.agreement_on == "validation" and result.agreement > 60
    said = cli("predict", "--model", "second", "--data", "val/1-5.png", "--topk", "4")
    (each,) = said.json["predictions"]
    assert "from 50%" in said.stderr
    assert each["tags"] == [name for name, value in zip(each["classes"], each["probabilities"]) if value >= 0.5]


def test_a_live_teacher_gives_the_losses_of_the_cache(student):
    settings = {"epochs": 1, "label_weight": 0.5, "class_weights": "balanced", "transform": "sandwich"}
    settings["transform_kwargs"] = {"widths": [0.5], "random_widths": 0, "from_widest": True}
    distill("cached", **settings)
    distill("live", live=True, teacher=tag_teacher(), **settings)
    assert log_lines("live")[0]["losses"] == pytest.approx(log_lines("cached")[0]["losses"], rel=0.02)


def test_an_ensemble_averages_probabilities_and_gives_an_absent_class_none(student):
    Path("map.csv").write_text("white,-")
    save([tag_teacher((2, 1, 0), sigmoid=True), tag_teacher((0, 1, 2), gain=20)], cache="both", class_map="map.csv")
    images, targets = views("both", 0)
    strong, weak = (tag_teacher(gain=gain).module(images / 255).sigmoid().detach() for gain in (40, 20))
    expected = torch.cat([(strong + weak)[:, :3] / 2, torch.zeros(48, 1)], 1)
    torch.testing.assert_close(targets, expected, atol=2e-3, rtol=0)


def test_embeddings_of_tagged_images_give_a_new_head_and_a_student_that_neighbours_score(student):
    save(cache="features", embeddings="fp16", topk=0)
    lc.save(lc.SaveConfig(from_cache="features", teacher=tag_teacher(), cache="head", topk=3))
    torch.testing.assert_close(views("head", 1)[1], views("cache", 1)[1], atol=5e-3, rtol=0)
    result = distill("headless", cache="features", val="val", extra_objectives={"embeddings": 1}, epochs=1)
    assert result.neighbours == 20 and result.map > 50
    voted = lc.predict(lc.PredictConfig(model=tag_teacher(), data="val/1-5.png", reference="data", neighbours=3))
    assert sorted(voted.predictions[0].tags) == ["blue", "red"]


def test_plan_and_append(student):
    planned = lc.plan(lc.PlanConfig(teacher=tag_teacher(), data="data", **WHOLE))
    assert [choice.kl > 0.01 for choice in planned.choices] == [True, False, False]
    truth = make_tagged("more", 16, seed=2)
    shutil.copytree("more", "data/more")
    assert save(append=True, topk=3, epochs=4).teacher_map > 95
    cache = lc.Cache()
    (batch,) = cache.loader(0, 64)
    assert {cache.keys[n][5:]: row for n, row in zip(batch.samples, batch.labels.tolist()) if n >= 48} == truth


def test_what_cannot_work_is_refused(student):
    make_teacher("softmax", TAGS)
    Path("softmax/logitcache.json").write_text(json.dumps({"command": "train"}))
    make_images("single", 6, classes=["blue", "red"])
    learn = ["distill", "--student", "resnet10t", *STUDENT, "--output", "no"]
    for command, words in [
        (["save", "--teacher", "softmax", "--data", "data", "--cache", "no"], "trained to pick one class"),
        (["eval", "--model", "softmax", "--data", "val"], "trained to pick one class"),
        ([*learn, "--set", "objective=dkd"], "kl, soft_ce or hard"),
        ([*learn, "--set", "task=single"], "task: the cache has multilabel"),
        (["train", "-c", "probe", "--model", "softmax", "--data", "data"], "A probe picks one class"),
        (["train", "--model", "softmax", "--data", "single", "--val", "val"], "validation images are multi-label"),
        (["train", "--model", "softmax", "--data", "single", "--set", "eval_metric=map"], "for multi-label runs"),
    ]:
        with pytest.raises(AssertionError, match=words):
            cli(*command)
    make_tagged("many", 400, seed=3)
    shuffled = lc.Teacher(tag_teacher((1, 2, 3, 0)).module, 32, (0, 0, 0), (1, 1, 1), TAGS)
    with pytest.raises(lc.LogitcacheError, match="pairs of unaugmented images"):
        save(shuffled, data="many", cache="no")


def test_unnamed_sigmoids_may_be_in_the_order_of_the_columns(empty):
    rows = [f"{name},{','.join(map(str, hot[::-1]))}" for name, hot in make_tagged("data", 64).items()]
    Path("data/labels.csv").write_text("\n".join([",".join(["path", *TAGS[::-1]]), *rows]))
    assert save(tag_teacher((3, 2, 1, 0), named=False), epochs=1).teacher_map > 95


def test_task_overrules_the_teacher(empty):
    make_images("data", 12)
    teacher = tag_teacher((0, 1, 2), sigmoid=True)
    save(teacher, cache="sigmoid", trust_teacher=True)
    save(teacher, cache="softmax", trust_teacher=True, task="single")
    torch.testing.assert_close(views("sigmoid", 0)[1].logit().softmax(1), views("softmax", 0)[1], atol=2e-3, rtol=0)
    assert Manifest.read(Path("softmax")).format == 1


@pytest.mark.parametrize(("other", "named"), [("dark", False), ("zero", False), ("zero", True)])
def test_one_logit_is_a_classifier_of_two_classes_in_either_order(empty, other, named):
    for name, hot in make_tagged("all", 32).items():
        folder = Path("data", "red" if hot[2] else other)
        folder.mkdir(parents=True, exist_ok=True)
        Image.open(f"all/{name}").save(folder / name)
    teacher = tag_teacher((2,), named, sigmoid=named)
    save(teacher, embeddings=None if named else "fp16")
    cache = lc.Cache()
    images, targets = views(cache, 0)
    assert cache.task == "single" and lc.check(lc.CheckConfig(teacher=teacher)).ok
    expected = tag_teacher((2,)).module(images / 255).sigmoid().detach()[:, 0]
    torch.testing.assert_close(targets[:, cache.classes.index("red")], expected, atol=2e-3, rtol=0)
    assert lc.evaluate(lc.EvalConfig(model=teacher, data="data")).recall == {
        **dict.fromkeys(["not red", "red"] if named else ["0", "1"], 100)
    }
    first = lc.predict(lc.PredictConfig(model=teacher, data="data/red/0-4.png")).predictions[0]
    assert first.classes[0] == ("red" if named else "1") and sum(first.probabilities) == pytest.approx(1)


@pytest.mark.slow
def test_an_int8_file_keeps_its_one_logit(empty):
    pytest.importorskip("onnxruntime")
    make_images("data", 16, classes=["blue", "green"])
    make_teacher("yes", ["green"])
    lenient = ["--set", "max_loss=100", "--set", "allow_unjudged=true"]
    cli("export", "--model", "yes", "--output", "yes.onnx", "--int8", "--data", "data", *lenient)
    assert loading.load("yes.onnx").output_count() == 1
    (own,), (file,) = (
        cli("predict", "--model", model, "--data", "data/blue/0-0.png").json["predictions"]
        for model in ("yes", "yes.onnx")
    )
    assert sorted(own["classes"]) == ["green", "not green"]
    assert file["probabilities"] == pytest.approx(own["probabilities"], abs=0.05)


def test_sounds_have_tags_too(empty):
    clips = pytest.importorskip("clip_support")
    rows = ["path,tags"]
    for n in range(21):
        names = [name for place, name in enumerate(clips.HERTZ) if (n % 7 + 1) >> place & 1]
        clips.soundfile.write(f"{n}.wav", sum(clips.tone(clips.HERTZ[name], 0.9, 16_000, n) for name in names), 16_000)
        rows.append(f"{n}.wav,{'|'.join(names)}")
    Path("sounds.csv").write_text("\n".join(rows))
    teacher = clips.hearing()
    teacher.module.register_forward_hook(lambda _, inputs, logits: logits - 9)
    assert clips.save(teacher, "audio", data="sounds.csv", **clips.PLAIN_SOUND).teacher_map == 100
    audio, _, targets = clips.replayed(1)
    torch.testing.assert_close(targets, teacher.module(audio).sigmoid(), atol=2e-3, rtol=0)
    result = distill("run", val="sounds.csv", score_learnt=True, epochs=12, val_every=12, lr=0.02, label_weight=1)
    assert (
        result.map > 85
        and cli("eval", "--model", "run", "--data", "sounds.csv", "--set", "score_learnt=true").json["map"]
        == result.map
    )
    assert cli("predict", "--model", "run", "--data", "0.wav").json["predictions"][0]["tags"] is not None
    cli("inspect", "--html", "page.html")
    assert "average precision" in Path("page.html").read_text()


def test_a_step_on_tags_can_be_replayed_as_a_graph(student, monkeypatch):
    settings = {"epochs": 1, "label_weight": 0.5, "class_weights": "balanced", "extra_objectives": {"auxiliary": 1}}
    distill("eager", graphs=False, **settings)
    tape.install(monkeypatch.setattr)
    distill("replayed", graphs=True, **settings)
    assert tape.counts["captures"] == 2 and log_lines("eager")[0]["agreement"] == log_lines("replayed")[0]["agreement"]
    assert_same_weights("eager", "replayed")
    save(cache="graphed", graphs=True, batch_size=8, topk=3)
    assert tape.counts["captures"] == 3
    torch.testing.assert_close(views("graphed", 1)[1], views("cache", 1)[1], atol=2e-3, rtol=0)


@pytest.mark.slow
def test_the_device_renderer_brings_the_same_tags_and_targets(student):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (plain,), (rendered,) = (lc.Cache().loader(0, 4, 8, world_size=12, device=each) for each in (None, device))
    assert torch.equal(plain.labels, rendered.labels.cpu()) and torch.equal(
        plain.partner_labels, rendered.partner_labels.cpu()
    )
    torch.testing.assert_close(plain.soft_targets(), rendered.soft_targets().cpu())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_tags_on_cuda_with_both_fast_paths(student):
    fast = {"device": "cuda", "graphs": True, "render": "device"}
    assert save(cache="fast", batch_size=8, topk=3, **fast).teacher_map > 95
    assert lc.check(lc.CheckConfig(cache="fast", teacher=tag_teacher(), device="cuda")).ok
    assert distill("on", cache="fast", val="val", epochs=12, lr=0.02, label_weight=1, **fast).map > 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"problem_type": "multi_label_classification"}, None),
        ({"problem_type": "single_label_classification"}, "trained to pick one class"),
        ({"problem_type": "regression"}, "regression model"),
    ],
)
def test_a_transformers_config_says_what_its_outputs_are(student, stated, words):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, id2label=dict(enumerate(TAGS)), **sizes, **stated)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    if words:
        with pytest.raises(lc.ConfigError, match=f"{words}.*task=multilabel"):
            save("vit", cache="new")
    save("vit", cache="new", epochs=1, task=words and "multilabel", trust_teacher=True)
    assert lc.Cache("new").task == "multilabel"


@pytest.mark.slow
def test_a_model_of_audiosets_classes_is_multi_label_though_it_does_not_say_so():
    transformers = pytest.importorskip("transformers")
    config = transformers.ASTConfig(id2label={0: "Speech", **{n: str(n) for n in range(1, 527)}})
    assert sigmoids.stated_by(config).multi_label and not sigmoids.stated_by(transformers.ASTConfig()).multi_label


@pytest.mark.slow
def test_ranks_score_tags_as_one_process_does(student):
    assert on_ranks(3, "eval", "--model", "run", "--data", "val").json["map"] == pytest.approx(student.map)
    learnt = on_ranks(2, "distill", "--student", "resnet10t", *STUDENT, "--val", "val", "--epochs", "1").json
    assert cli("eval", "--model", learnt["model"], "--data", "val").json["map"] == pytest.approx(learnt["map"])


def test_images_with_no_tag_count_where_none_has_two(student):
    rows = [row for row in Path("val/labels.csv").read_text().splitlines() if "|" not in row]
    Path("val/labels.csv").write_text("\n".join(rows))
    result = cli("eval", "--model", "run", "--data", "val/labels.csv").json  # some are training pictures, but lighter
    assert result["images"] + result["left_out"] == len(rows) - 1 == 10
