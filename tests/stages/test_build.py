"""`build`, with tiny models in place of the published ones."""

import functools
import json
import shlex
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import CLASSES, Command, at, cli, make_images, make_teacher

import logitcache
from logitcache.config.build import BuildConfig
from logitcache.config.review import ReviewConfig
from logitcache.stages import build
from logitcache.stages.build import students, teaching
from logitcache.stages.build.photos import Photos
from logitcache.stages.build.project import Project
from logitcache.stages.build.students import Candidate
from logitcache.stages.review.ledger import Ledger
from logitcache.stages.review.subject import Subject
from logitcache.text import read_yaml

pytest.importorskip("onnxruntime")
BUILD = ["build", "--data", "pile", "--output", "m.onnx", "--set", "students=[small]", "--budget-ms", 500]
BUILD += ["--set", "max_loss=20"]


@pytest.fixture
def pile(project, monkeypatch):
    make_images("sorted", 120, seed=3)
    Path("pile").mkdir()
    for path in Path("sorted").glob("*/*"):
        shutil.copy(path, "pile")
    make_teacher("small", 5, trained=True)
    shorten(monkeypatch.setattr)


def shorten(put=setattr):
    put(students, "SIZES", (32,))
    put(students, "TIMED_SIZE", 32)
    put(students, "default_epochs", lambda photos: 2)


def ran(result):
    return [step["name"] for step in result["steps"] if step["ran"]]


@pytest.mark.slow
def test_a_teacher_and_a_pile_give_a_file_and_a_second_build_does_only_what_is_new(pile):
    first = cli(*BUILD, "--teacher", "teacher").json
    assert ran(first) == ["timing", "teacher", "student", "export", "latency", "report"]
    assert first["agreement"] > 80 and first["top1"] is None and first["bytes"] == Path("m.onnx").stat().st_size
    assert cli("eval", "--model", "m.onnx", "--data", "val").json["top1"] > 80
    assert (
        "120, of which 0" in Path(first["report"]).read_text()
        and "`teacher`" in Path("m-project/README.md").read_text()
    )
    file = Path("m.onnx").read_bytes()
    Path("m.onnx").unlink()
    shutil.copytree("pile", "elsewhere")
    assert (
        not ran(cli(*BUILD, "--teacher", "teacher", "--data", "elsewhere").json) and Path("m.onnx").read_bytes() == file
    )
    for step in first["steps"][1:3]:  # the commands are as a user could type them
        assert cli(*shlex.split(step["command"])[1:]).json

    for path in Path("val").glob("*/*"):
        shutil.copy(path, "pile")
    second = cli(*BUILD, "--teacher", "teacher").json
    assert ran(second) == ["teacher", "student", "export", "latency", "report", "last file"]
    assert (
        "--append" in second["steps"][1]["command"] and "--student m-project/student-" in second["steps"][2]["command"]
    )
    assert Path("m.onnx").read_bytes() != file and set(second["changes"]) <= set(CLASSES)


@pytest.mark.slow
def test_names_and_then_labels_put_new_heads_on_the_same_embeddings(pile):
    from text_image import make_text_image

    make_text_image("towers")
    named = [*BUILD, "--teacher", "towers", "--class-names", "blue,green,red", "--set", "max_loss=100"]
    assert ran(cli(*named).json)[:3] == ["timing", "teacher", "targets"]
    rows = [f"../pile/{path.name},{path.parent.name}" for path in sorted(Path("sorted").glob("*/*"))[::4]]
    Path("m-project/labels.csv").write_text("\n".join(["path,label", *rows]))
    result = cli(*named).json
    assert ran(result)[:3] == ["probe", "targets", "student"]
    assert cli("eval", "--model", "m.onnx", "--data", "val").json["top1"] > 60
    assert "blue; green; red" in Path("m-project/README.md").read_text()
    assert len(Ledger(Subject(ReviewConfig(project="m-project"))).marks) == 30
    Path("m-project/labels.csv").unlink()
    assert not Ledger(Subject(ReviewConfig(project="m-project"))).marks


def test_a_list_and_negatives_are_joined_with_the_datas_own_labels(pile):
    own, other = sorted(Path("sorted/red").iterdir())[:2]
    Path("more.csv").write_text(f"path,label,note\n{own},green\n{other},,unusable\n")
    given = {"data": "sorted", "output": "m.onnx", "labels": "more.csv", "negatives": "val", "other": "rest"}
    photos = Photos.of(BuildConfig(**given))
    assert Counter(row.label for row in photos.joined.values()) == {"blue": 40, "green": 41, "red": 38, "rest": 12}
    assert (photos.count, photos.labelled, photos.leave_out) == (132, 131, Path("more.csv"))
    shutil.make_archive("packed", "zip", "sorted")
    with pytest.raises(logitcache.ConfigError, match="Unpack"):
        Photos.of(BuildConfig(**given | {"data": "packed.zip"}))


@pytest.mark.slow
def test_negatives_become_the_files_catch_all(pile):
    from text_image import make_text_image

    make_text_image("towers")
    shutil.move("sorted/red", "reds")
    named = ["--teacher", "towers", "--class-names", "blue,green", "--other", "rest", "--set", "max_loss=100"]
    cli(*BUILD, *named, "--data", "sorted", "--negatives", "reds")
    assert cli("eval", "--model", "m.onnx", "--data", "val").json["false_accepts"] <= 25
    make_images("foreign", 150, seed=9, classes=["red"])
    result = cli(*BUILD, *named, "--negatives", "foreign", "--output", "n.onnx", "--set", "must_beat_chance=false").json
    assert result["top1"] is None and result["agreement"] is not None  # the negatives alone are no test


def write_labels(path, label_of):
    photos = enumerate(sorted(Path("sorted").glob("*/*")))
    Path(path).write_text("path,label\n" + "".join(f"pile/{p.name},{label_of(n, p.parent.name)}\n" for n, p in photos))


@pytest.mark.slow
def test_corrected_labels_reach_the_student_of_a_given_teacher(pile):
    command = [*BUILD, "--teacher", "teacher", "--labels", "labels.csv"]
    write_labels("labels.csv", lambda n, name: "blue" if name == "red" and n % 4 else name)
    cli(*command, "--set", "must_beat_chance=false")
    write_labels("labels.csv", lambda n, name: name)
    run = Path(cli(*command).json["report"]).parent
    assert read_yaml(run / "config.yaml")["distill"]["label_weight"] == 0
    write_labels("labels.csv", lambda n, name: "")
    result = cli(*command).json
    assert (
        result["top1"] is None
        and read_yaml(Path(result["report"]).with_name("config.yaml"))["distill"]["label_weight"] == 0
    )
    assert cli("eval", "--model", "m.onnx", "--data", "val").json["top1"] > 80


@pytest.mark.slow
def test_photos_may_come_and_go_and_move_and_max_loss_may_change(pile):
    command = [*BUILD, "--teacher", "teacher"]
    first, file = cli(*command).json, Path("m.onnx").read_bytes()
    added = [Path(shutil.copy(path, "pile")) for path in Path("val").glob("*/*")]
    assert cli(*command).json["report"] != first["report"]
    for path in added:
        path.unlink()
    assert cli(*command).json["report"] == first["report"]
    Path("pile").rename("moved")
    assert ran(cli(*command, "--data", "moved", "--set", "max_loss=30").json) == ["export", "latency", "report"]
    assert "student" in ran(cli(*command, "--data", "moved", "--set", "seed=1").json)
    assert Path("m.onnx").read_bytes() != file


@pytest.mark.slow
def test_a_few_labels_in_the_data_itself_leave_the_score_to_the_teacher(pile):
    write_labels("few.csv", lambda n, name: name if n % 20 == 1 else "")
    result = cli(*BUILD, "--teacher", "teacher", "--data", "few.csv").json
    assert result["top1"] is None and result["agreement"] > 80


@pytest.mark.slow
def test_labels_that_mean_nothing_give_no_file(pile, monkeypatch):
    monkeypatch.setattr(teaching, "_flops", lambda compute: 1e3)
    noise = np.random.default_rng(0)
    for number in range(300):  # each picture is in both classes, so any model is right on half
        pixels = noise.integers(256, size=(32, 32, 3), dtype=np.uint8)
        for name in "ab":
            Path("twice", name).mkdir(parents=True, exist_ok=True)
            pixels[0, 0, 0] ^= 1
            Image.fromarray(pixels).save(f"twice/{name}/{number}.png")
    assert "no better than chance" in cli(*BUILD, "--data", "twice", status=1).stderr and not Path("m.onnx").exists()
    assert cli(*BUILD, "--data", "twice", "--set", "must_beat_chance=false").json["top1"] < 60


def test_a_project_keeps_its_route_on_any_machine_and_its_teacher_for_good(pile, monkeypatch):
    def route(flops, minutes):
        monkeypatch.setattr(teaching, "_flops", lambda compute: flops)
        config = BuildConfig(data="sorted", output="m.onnx", minutes=minutes)
        chosen = teaching.choose(config, Photos.of(config), None, Project(Path("m-project")))
        return chosen.kind, chosen.size

    Path("m-project").mkdir()
    assert route(1e10, 1) == route(1e13, 1) == ("labels", None)
    assert route(1e10, 10) == route(1e10, 1) == route(1e10, 1000) == ("probe", 160)


@pytest.mark.slow
def test_a_list_of_labels_leaves_split_data_its_validation_part(pile):
    Path("split").mkdir()
    Path("sorted").rename("split/train"), Path("val").rename("split/val")
    corrected = [min(Path("split", part, "red").iterdir()) for part in ("train", "val")]
    Path("labels.csv").write_text("path,label\n" + "".join(f"{path},blue\n" for path in corrected))
    command = [*BUILD, "--teacher", "teacher", "--data", "split", "--labels", "labels.csv"]
    assert cli(*command).json["top1"] <= 100 * 11 / 12 + 0.01
    state = json.loads(Path("m-project/build.json").read_text())
    assert state["student"]["value"]["validation_images"] == state["report"]["value"]["images"] == 12
    make_images("split/val", 6, seed=9)
    assert ran(cli(*command).json) == ["export", "latency", "report"]


@pytest.mark.slow
def test_a_project_may_move_and_its_pile_get_a_subfolder_and_corrections(pile):
    command = [*BUILD, "--teacher", "teacher", "--project", "moved"]
    cli(*command, "--project", "first")
    Path("first").rename("moved")
    shutil.copytree("val/red", "pile/new")
    result = cli(*command).json
    assert "last file" in ran(result) and "--student moved/student-" in result["steps"][2]["command"]
    wrong = [f"../pile/{path.name}," for path in sorted(Path("sorted/red").iterdir())[:15]]
    Path("moved/labels.csv").write_text("path,label\n" + "blue\n".join(wrong) + "blue")
    assert "teacher" not in ran(cli(*command).json)
    Path("moved/labels.csv").write_text(f"path,label\n{wrong[0]}zebra")
    assert "no such class" in cli(*command, status=2).stderr


def test_labels_whose_photos_have_moved_are_not_dropped(pile):
    own, other = sorted(Path("sorted/red").iterdir())[:2]
    Path("more.csv").write_text(f"path,label,note\nold/{own.name},green\nold/{other.name},,unusable\n")
    given = {"data": "pile", "output": "m.onnx", "labels": "more.csv", "negatives": "val", "other": "rest"}
    with pytest.raises(logitcache.ConfigError, match="correct the paths"):
        Photos.of(BuildConfig(**given))


def killed_after(count):
    shorten()
    at(Project, "keep", count, signal.SIGKILL)()


@pytest.mark.slow
@pytest.mark.parametrize("route", ["teacher", "probe"])
def test_it_resumes_from_a_kill_at_the_end_of_each_step(pile, route):
    from text_image import make_text_image

    command, steps = [*BUILD, "--teacher", "teacher"], {"timing", "teacher", "student", "export", "shipped"}
    if route == "probe":
        make_text_image("towers")
        command = [*BUILD, "--teacher", "towers", "--class-names", "blue,green,red", "--data", "sorted"]
        steps |= {"probe", "targets"}
    endings = []
    while 0 not in endings:
        killed = Command(*command, prepare=functools.partial(killed_after, 2))
        killed.process.join(120)
        endings.append(killed.process.exitcode)
        assert endings[-1] in (0, -signal.SIGKILL) and len(endings) < 20
    assert len(endings) > len(steps) and steps <= json.loads(Path("m-project/build.json").read_text()).keys()
    assert not ran(cli(*command).json) and cli("eval", "--model", "m.onnx", "--data", "val").json["top1"] > 80


def test_what_cannot_be_built_is_refused_before_any_work(pile):
    assert "--class-names" in cli(*BUILD, status=2).stderr
    assert ".tflite" in cli(*BUILD, "--output", "m.bin", status=2).stderr
    assert "no project" in cli(*BUILD, "--teacher", "teacher", "--project", "sorted", status=2).stderr
    Path("m.onnx").write_text("mine")
    cli(*BUILD, "--teacher", "teacher", status=2)
    assert Path("m.onnx").read_text() == "mine" and not Path("m-project").exists()


def test_trials_are_run_only_where_they_fit_their_share():
    found = [Candidate(name, 160, seconds) for name, seconds in (("a", 30), ("b", 20), ("c", 5))]
    assert [len(students.worth_trying(found, seconds)) for seconds in (100, 300, 450, 600)] == [1, 1, 2, 3]


def test_a_file_that_is_plainly_worse_does_not_replace_the_last():
    def scored(top1, classes="ab"):
        return {"top1": top1, "images": 300, "recall": dict.fromkeys(classes, top1)}

    config = BuildConfig(data="pile", output="m.onnx")
    assert build._changes(scored(90), scored(88), config, Path("new"), True) == {"a": -2, "b": -2}
    assert build._changes(scored(90), scored(70, "abc"), config, Path("new"), True) == {"a": -20, "b": -20}
    with pytest.raises(logitcache.LogitcacheError, match="stays as it is"):
        build._changes(scored(90), scored(70), config, Path("new"), True)


def test_a_probe_takes_its_embeddings_from_a_cache_of_the_same_backbone(project):
    cli("save", "--teacher", "teacher", "--unlabelled", "data", "--cache", "plain", "--set", "augment=plain")
    make_images("data", 6, seed=8)
    probe = ["train", "-c", "probe", "--data", "data", "--val", "val"]
    own = cli(*probe, "--model", "teacher", "--output", "own").json
    stored = cli(*probe, "--model", "teacher", "--output", "stored", "--set", "cache=plain").json
    assert stored["top1"] == own["top1"] > 90 and 0 < abs(stored["loss"] - own["loss"]) < 0.05
    make_teacher("other", CLASSES, seed=5)
    assert "another backbone" in cli(*probe, "--model", "other", "--set", "cache=plain", status=3).stderr
    assert "whole images" in cli(*probe, "--model", "teacher", "--set", "cache=cache", status=2).stderr
