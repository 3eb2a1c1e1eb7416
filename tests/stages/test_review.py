"""`review`, through its requests and in a real browser."""

import http.client
import json
import os
import shlex
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CLASSES, Command, cli, free_port, make_images, make_teacher

from logitcache.data.tables.label_file import LabelFile, Mark
from logitcache.stages.review import choosing

pytest.importorskip("flask")
PLAIN = ["--set", "augment=plain", "--set", "trust_teacher=true"]


class Review(Command):
    def __init__(self, *arguments, port=None):
        self.port = port or free_port()
        super().__init__("review", "--no-browser", "--port", self.port, *arguments)
        self.until(lambda: (out := Path(f"{self.pid}.out")).exists() and out.read_text().endswith("\n"))
        self.address = Path(f"{self.pid}.out").read_text().strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    def ask(self, path, body=None, status=200, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        headers = {"Content-Type": "application/json"} | {key.replace("_", "-"): own for key, own in headers.items()}
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        assert response.status == status, response.read()
        return json.load(response) if "json" in response.headers["Content-Type"] else response.read()

    def photos(self, view="queue"):
        return self.ask(f"/api/photos?count=500&view={view}")["photos"]

    def label(self, photos, label=None):
        return self.ask("/api/marks", {each["id"]: [label or truth(each["key"]), "reviewed"] for each in photos})

    def settled(self):
        while (state := self.ask("/api/state"))["fitting"] or state["testing"]:
            time.sleep(0.02)
        return state


def truth(key):
    return CLASSES[int(Path(key).stem.split("-")[1]) % 3]


def listed(path="c-labels.csv"):
    return {Path(file).name: mark.label for file, mark in LabelFile(Path(path)).read().items()}


@pytest.fixture
def pile(project):
    """Photos with no labels, and a cache from a teacher that has the names of two classes swapped."""
    make_images("sorted", 120, seed=3)
    Path("pile").mkdir()
    for path in Path("sorted").glob("*/*"):
        shutil.copy(path, "pile")
    shutil.copytree("teacher", "swapped")
    config = json.loads(Path("swapped/config.json").read_text())
    Path("swapped/config.json").write_text(json.dumps(config | {"label_names": ["green", "blue", "red"]}))
    cli("save", "--teacher", "swapped", "--unlabelled", "pile", "--cache", "c", *PLAIN)


def test_labels_mend_the_teacher_and_the_commands_carry_on(pile):
    with Review("--cache", "c") as review:
        assert review.address == f"http://127.0.0.1:{review.port}/"
        assert {truth(each["key"]) for each in review.photos("class:blue")} == {"green"}
        seen = []
        for _ in range(6):
            review.label(batch := review.photos()[:7])
            seen += [each["id"] for each in batch]
            state = review.settled()
        assert len(set(seen)) == len(seen) == state["views"]["labelled"] == len(listed()) == 42
        assert {truth(each["key"]) for each in review.photos("class:blue")} == {"blue"}
        assert {(each["was"], each["guesses"][0][0]) for each in review.photos("changed")} == {
            ("blue", "green"),
            ("green", "blue"),
        }
        assert 7 <= state["estimate"]["hits"] == state["estimate"]["photos"] < 30 and state["estimate"]["low"] < 90
        review.ask("/api/marks", {review.photos()[0]["id"]: ["", "unusable"]})
        probe, save, distill = (shlex.split(each)[1:] for each in review.ask("/api/finish", {})["commands"])
        review.process.join(60)
        assert review.process.exitcode == 0
    cli(*probe)
    assert cli("inspect", "--cache", cli(*save).json["cache"]).json["labelled"] == 42
    distill[distill.index("--student") + 1] = "teacher"
    student = cli(*distill, "--epochs", 2, "--val-fraction", 0)
    assert (
        "119 images" in student.stderr
        and cli("eval", "--model", probe[probe.index("--output") + 1], "--data", "val").json["top1"] == 100
    )


def test_labels_in_the_data_are_doubted_and_kept(project):
    make_images("data", 60, seed=3)
    os.rename("data/red/3-2.jpg", "data/blue/3-2.jpg")
    cli("save", "--teacher", "teacher", "--data", "data", "--cache", "c", *PLAIN)
    with Review("--cache", "c") as review:
        review.settled()
        (doubted,) = review.photos("doubts")
        assert (doubted["key"], doubted["guesses"][0][0], review.photos()) == ("blue/3-2.jpg", "red", [])
        review.label([doubted])
        assert not review.settled()["views"]["doubts"] and listed() == {"3-2.jpg": "red"}
        assert "--data c-labels.all.csv" in review.ask("/api/finish", {})["commands"][0]
    assert len(listed("c-labels.all.csv")) == 97 and listed("c-labels.all.csv")["3-2.jpg"] == "red"


def test_a_spreadsheet_and_a_second_server_lose_nothing(pile):
    with Review("--cache", "c") as review, Review("--cache", "c") as second:
        a, b, c, d, e = review.photos()[:5]
        review.label([a, b])
        opened = Path("c-labels.csv").read_text().splitlines()
        review.label([c])
        rows = [f"{opened[0]},who", opened[1].replace(truth(a["key"]), "=1+1") + ",me", opened[2], "elsewhere.jpg,red"]
        Path("c-labels.csv").write_text("\r\n".join(rows).replace(",", ";"), "utf-16")
        state = review.settled()
        assert "put back" in state["notice"] and "=1+1" in [each["name"] for each in state["classes"]]
        second.label([d])
        review.label([e])
        assert listed() == {each["key"]: truth(each["key"]) for each in (b, c, d, e)} | {
            a["key"]: "=1+1",
            "elsewhere.jpg": "red",
        }
        assert "'=1+1,reviewed,me" in Path("c-labels.csv").read_text()

        Path("c-labels.csv").write_text(broken := "name,kind\nx.jpg,red\n")
        assert "no column 'path'" in review.ask("/api/marks", {a["id"]: ["red", ""]}, status=409)["error"]
        assert review.settled()["problem"] and Path("c-labels.csv").read_text() == broken


def test_it_serves_its_own_page_and_photos_alone(pile):
    with Review("--cache", "c") as review:
        photo = review.photos()[0]
        assert review.ask(f"/photo/large/{photo['id']}").startswith(b"\xff\xd8")
        review.ask("/api/state", Host="localhost:9000")  # as through SSH
        review.ask("/api/state", Host="example.test", status=400)
        marks = {photo["id"]: ["red", ""]}
        review.ask("/api/marks", marks, Origin="http://example.test", status=403)
        review.ask("/api/marks", marks, Content_Type="text/plain", status=415)
        review.ask(f"/photo/small/{photo['id']}", Sec_Fetch_Site="cross-site", status=403)
        for path in ("/page/../server.py", "/photo/small/..%2Fteacher%2Fconfig.json", f"/photo/small/{'0' * 16}"):
            review.ask(path, status=404)
        Path("pile", photo["key"]).write_text("something private")
        assert "has changed" in review.ask(f"/photo/small/{photo['id']}", status=409)["error"]
        assert not Path("c-labels.csv").exists()
        assert "another --port" in cli("review", "--cache", "c", "--port", review.port, status=2).stderr
        os.kill(review.pid, signal.SIGINT)
        review.process.join(60)
        assert review.process.exitcode == 0


def test_what_cannot_be_reviewed_is_refused(project):
    assert "-c embeddings" in cli("review", "--port", 0, status=2).stderr
    assert "logitcache build" in cli("review", "--project", "data", "--port", 0, status=2).stderr
    shutil.make_archive("packed", "zip", "data")
    cli("save", "--teacher", "teacher", "--data", "packed.zip", "--cache", "c", *PLAIN)
    assert "Unpack" in cli("review", "--cache", "c", "--port", 0, status=2).stderr


def test_the_queue_spreads_over_what_is_unsure():
    generator = torch.Generator().manual_seed(0)
    clusters = torch.arange(400) % 8
    features = torch.eye(8, 32)[clusters] + 0.03 * torch.randn(400, 32, generator=generator)
    unsure = torch.where((clusters < 5)[:, None], torch.tensor([0.5, 0.5]), torch.tensor([1.0, 0]))
    chosen = choosing.herded(features, unsure, np.arange(400) == 4, 4)
    assert sorted(clusters[chosen].tolist()) == [0, 1, 2, 3]


def test_the_fair_sample_is_not_skewed_by_the_hard_photos_that_were_labelled():
    generator, shares = np.random.default_rng(0), []
    for _ in range(100):
        is_hard = generator.random(1000) < 0.2
        is_marked = is_hard & (generator.random(1000) < 0.7)
        is_marked[np.flatnonzero(~is_marked)[:30]] = True
        shares.append(is_hard[choosing.fair_sample(is_marked)].mean())
    assert np.mean(shares) == pytest.approx(0.2, abs=0.025)


def test_a_list_keeps_odd_names(empty):
    marks = {
        str(empty / name): Mark(label)
        for name, label in {"=a.jpg": "-x", 'b, "c".jpg': "<b>", "ü/ d.jpg": "007"}.items()
    }
    LabelFile(empty / "l.csv").change(marks)
    assert LabelFile(empty / "l.csv").read() == marks
    Path("l.csv").write_text("Path,Label,Note\na.jpg,,Unusable.\nb.jpg,red,unusable\n")
    assert LabelFile(empty / "l.csv").unusable() == [str(empty / "a.jpg")]


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no browser")
    with playwright.sync_playwright() as driver:
        page, errors = driver.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        playwright.expect.set_options(timeout=30_000)
        page.shows = lambda selector, text: playwright.expect(page.locator(selector)).to_contain_text(text)
        yield page
        assert not errors


@pytest.mark.slow
def test_the_whole_job_in_a_browser(pile, page, monkeypatch):
    from text_image import make_text_image

    from logitcache.stages.build import students

    pytest.importorskip("onnxruntime")
    make_text_image("towers")
    make_teacher("small", 5, trained=True)
    for name, value in {"SIZES": (32,), "TIMED_SIZE": 32, "default_epochs": lambda photos: 2}.items():
        monkeypatch.setattr(students, name, value)
    keys = ["--set", "students=[small]", "--set", "max_loss=100", "--budget-ms", 500, "--output", "m.onnx"]
    cli("build", "--data", "pile", "--teacher", "towers", "--class-names", "blue,green", *keys)
    labels = "m-project/labels.csv"

    def label(count):
        for number in range(len(listed(labels)) + 1, len(listed(labels)) + count + 1):
            page.wait_for_selector("figure.current")
            page.keyboard.type(truth(page.inner_text("#about"))[:3])
            page.keyboard.press("Enter")
            page.shows("#progress", f"{number} of 120")
            assert len(listed(labels)) == number

    with Review("--project", "m-project") as review:
        page.goto(review.address)
        for name in ("red", "<img src=x>"):
            page.fill("#new-class", name)
            page.keyboard.press("Enter")
            page.shows("#title", name)
        assert not page.query_selector("nav img, #title img")
        page.keyboard.press("Control+z")
        page.shows("#status", "Undone")
        page.click("#views >> text=red")
        page.fill("#descriptions", "red\nrose")
        page.click("text=Apply")
        page.shows("#status", "Saved")
        page.click("#views >> text=To label")
        label(4)
        last = list(listed(labels))[-1]
        page.reload()
        page.shows("#progress", "4 of 120")
        page.keyboard.press("Control+z")
        page.shows("#progress", "3 of 120")
        page.shows("#about", last)
        assert last not in listed(labels)
    page.keyboard.press("Enter")
    page.shows("#problem", "Not saved")
    with Review("--project", "m-project", port=review.port) as review:
        label(33)
        assert page.is_hidden("#problem") and all(truth(key) == own for key, own in listed(labels).items())
        for key in ("Shift+ArrowRight", "Shift+ArrowRight", "Delete"):
            page.keyboard.press(key)
        page.shows("#views", "Unusable3")
        page.keyboard.press("+")
        assert page.is_visible("#large")
        page.keyboard.press("Escape")
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        page.click("#finish")
        page.shows("#done", "logitcache build")
        command = shlex.split(page.inner_text("#done pre"))[1:]
    result = cli(*command).json
    assert [step["name"] for step in result["steps"] if step["ran"]][:3] == ["probe", "targets", "student"]
    targets = shlex.split(next(step["command"] for step in result["steps"] if step["name"] == "targets"))
    assert cli("inspect", "--cache", targets[targets.index("--cache") + 1]).json["labelled"] == 36
    assert "red or rose" in Path("m-project/README.md").read_text()
    assert cli("eval", "--model", "m.onnx", "--data", "val").json["top1"] > 60
