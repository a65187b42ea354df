"""What comes out of a job: predictions, exports, pictures and reports."""

import base64
import json
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

import ktg_fast
from ktg_fast import Classifier, Epoch, InputError, SearchProgress, TrainResult, build_model, preset, train

from .parts import COLOURS, TINY, class_folders, cli, colours, graph_of, picture, relative_error, tiny
from .test_search import SMALL, hard

NODE, OTHER, CLASS = "<img src=x onerror=alert(1)>", '_"$x^$"[bold]&生徒', "<b>=1+1[red]"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An ensemble on a folder of pictures, with names that would be markup, TeX or code if not kept as text."""
    root = tmp_path_factory.mktemp("outputs")
    class_folders(root / "photos", 15)
    (root / "photos/red").rename(root / "photos" / CLASS)
    edges = [
        {"from": "label", "to": NODE},
        {"from": "label", "to": OTHER},
        {"from": NODE, "to": OTHER, "attention": "apart", "gate": "linear"},
    ]
    nodes = {NODE: {"model": "resnet8"}, OTHER: {"model": "abn_resnet8", "normalize": {"mean": 0.5, "std": 0.25}}}
    graph = {"nodes": nodes, "edges": edges, "target": "ensemble", "ensemble": {"combine": "probabilities"}}
    train(graph, root / "photos", root / "run", epochs=6, batch_size=8, schedule="cosine", lr=0.03)
    return root / "run"


def test_evaluate_and_predict(run, tmp_path):
    assert "accuracy 100.00% on 6 images (split: holdout)" in cli("evaluate", run)
    paths = [picture(tmp_path / colour / "new one.png", colour, (50, 70)) for colour in COLOURS]
    rows = [json.loads(line) for line in cli("predict", run, *paths, "--json --top 5").splitlines()]
    assert [(row["picture"], row["class"]) for row in rows] == [(str(paths[0]), CLASS), (str(paths[1]), "green")]
    assert sum(rows[0]["probabilities"].values()) == pytest.approx(1)
    assert f"new one.png: {CLASS} (" in cli("predict", run, tmp_path / "red", "--node", f"'{OTHER}'")
    assert 'the model has no class "red"' in cli("evaluate", run, "--data", tmp_path, code=1)
    assert NODE in (shown := cli("status", run)) and OTHER in shown


def test_classes_are_matched_by_name(run, tmp_path):
    classifier = Classifier.load(run)
    for colour, name in (("red", "green"), ("green", CLASS)):
        picture(tmp_path / name / "0.png", colour)
    assert classifier.evaluate(tmp_path) == {"accuracy": 0, "split": "all", "images": 2}
    classifier.classes.reverse()
    assert classifier.evaluate(tmp_path)["accuracy"] == 1


def test_safetensors_exports_carry_all_that_is_needed(run, tmp_path):
    cli("export", run, "--node", f"'{OTHER}'", "--out", tmp_path / "one.safetensors")
    with safe_open(tmp_path / "one.safetensors", "pt") as file:
        notes = json.loads(file.metadata()["ktg_fast"])
    module, x = build_model(notes["model"], len(notes["classes"])).eval(), torch.rand(3, *notes["shape"])
    module.load_state_dict(load_file(tmp_path / "one.safetensors"))
    assert notes["classes"] == [CLASS, "green"]
    assert (
        relative_error(
            module((x - notes["mean"][0]) / notes["std"][0]).logits, Classifier.load(run, OTHER, device="cpu")(x)
        )
        < 1e-5
    )
    cli("export", run)
    assert {key.partition("/")[0] for key in load_file(run / "model.safetensors")} == {NODE, OTHER}
    assert "end the name in" in cli("export", run, "--out", tmp_path / "model.pt", code=1)


def onnx_agrees(run, path, pictures):
    """Prepare the pictures from the file's own metadata alone, and compare with `predict`."""
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    notes = json.loads(session.get_modelmeta().custom_metadata_map["ktg_fast"])
    side = notes["shape"][1]
    stored = round(side / notes["crop"])
    margin, images = (stored - side) // 2, []
    for file in pictures:
        fitted = np.asarray(Image.open(file).resize((stored, stored), Image.Resampling.BILINEAR))
        images.append(fitted[margin : margin + side, margin : margin + side].transpose(2, 0, 1) / np.float32(255))
    found = torch.from_numpy(session.run(None, {"images": np.stack(images)})[0]).softmax(1)
    expected = torch.stack([probabilities for _, probabilities in Classifier.load(run, device="cpu").predict(pictures)])
    assert torch.equal(found.argmax(1), expected.argmax(1)) and (found - expected).abs().max() < 1e-3
    assert b"site-packages" not in path.read_bytes()


def noisy_jpegs(root, count, side):
    paths = class_folders(root, count, (side, side))
    for number, path in enumerate(paths):
        noise = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
        Image.blend(Image.open(path), Image.fromarray(noise).resize((side, side)), 0.5).save(path)
    return paths


def test_an_ensemble_as_onnx(run, tmp_path):
    pytest.importorskip("onnxscript")
    cli("export", run, "--out", tmp_path / "model.onnx")
    onnx_agrees(run, tmp_path / "model.onnx", noisy_jpegs(tmp_path, 3, 30)[1:])


@pytest.mark.slow
def test_a_pretrained_timm_teacher_and_a_torchvision_student_at_224_pixels(tmp_path):
    pictures = noisy_jpegs(tmp_path / "photos", 5, 300)
    nodes = {"student": "mobilenet_v3_small", "teacher": "timm/resnet18.a1_in1k"}
    graph_of(nodes, "label student", ("teacher student", {"attention": "closer"})).save(tmp_path / "graph.yaml")
    cli(
        "train",
        tmp_path / "graph.yaml",
        "--data",
        tmp_path / "photos",
        "--out",
        tmp_path / "run",
        "--epochs 2 --batch-size 4 --schedule cosine",
    )
    teacher = Classifier.load(tmp_path / "run", "teacher")
    assert teacher.shape == (3, 224, 224) and teacher.metadata["teacher"]["mean"] == [0.485, 0.456, 0.406]
    published = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True)
    assert relative_error(teacher.members[0].module.layer3[0].conv1.weight, published.layer3[0].conv1.weight) < 0.1
    cli("export", tmp_path / "run", "--out", tmp_path / "model.onnx")
    onnx_agrees(tmp_path / "run", tmp_path / "model.onnx", pictures[3:8])


def words_in(svg):
    return " | ".join(
        element.text or "" for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    )


def test_drawings(run, tmp_path):
    for kind in ("svg", "png", "dot"):
        cli("draw", run, "--out", tmp_path / f"graph.{kind}")
    words = words_in((tmp_path / "graph.svg").read_bytes())
    assert all(word in words for word in (OTHER, NODE[:12], "100.00%", "target", "linear gate", "closer and apart"))
    assert Image.open(tmp_path / "graph.png").width > 500
    dot = (tmp_path / "graph.dot").read_text()
    assert r'label="_\"$x^$\"[bold]&amp;生徒\nabn_resnet8' in dot and dot.count("->") == 5 and "style=dotted" in dot
    assert "frozen" in words_in(ktg_fast.draw("distillation", tmp_path / "preset.svg").read_bytes())


def titles(page):
    return re.findall("<h2>(.*)</h2>", page.read_text())[:-1]


@pytest.fixture(scope="module")
def pages(run, tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    ktg_fast.search(hard(), root / "search", trials=25, **SMALL | {"reruns": 1})
    ktg_fast.compare(root / "search", hard(), root / "compare", seeds=2, allow_code=True)
    for folder in (run, root / "search", root / "compare"):
        cli("report", folder)
    return [folder / "report.html" for folder in (run, root / "search", root / "compare")]


def test_each_report_has_its_sections_and_keeps_names_as_text(pages):
    assert [titles(page) for page in pages] == [
        ["The graph", "Learning curves", "Edges", "Attention maps", "Disagreement"],
        [
            "Leading graphs",
            "Progress",
            "Survival at each rung",
            "Which gates and models mattered",
            "Early ranks against late ones",
        ],
        ["Gains", "Accuracy", "The graphs"],
    ]
    text = pages[0].read_text()
    assert NODE not in text and "&lt;img src=x" in text
    words = " ".join(words_in(base64.b64decode(svg)) for svg in re.findall('base64,([^"]*)"', text))
    assert CLASS in words and words.count(OTHER) >= 5


def test_a_report_on_a_job_that_is_still_running(tmp_path):
    seen = []

    def look(folder, when):
        return lambda event: when(event) and seen.append((ktg_fast.report(folder).read_text(), cli("status", folder)))

    watch = look(tmp_path / "run", lambda event: isinstance(event, Epoch) and event.epoch < 3)
    train(preset("mutual", [TINY]), colours(), tmp_path / "run", epochs=3, allow_code=True, callbacks=[watch])
    assert "no epoch yet" in seen[0][0] and "Not finished: epoch 1 of 3" in seen[1][0] and "epoch 1 of 3" in seen[1][1]
    watch = look(tmp_path / "search", lambda event: isinstance(event, SearchProgress) and len(seen) == 2)
    ktg_fast.search(hard(), tmp_path / "search", trials=3, callbacks=[watch], **SMALL)
    assert "of 3 trials" in seen[2][0] and "left" in seen[2][1]
    with pytest.raises(InputError, match="holds no ktg-fast job"):
        ktg_fast.report(tmp_path)


@pytest.mark.slow
def test_the_pages_in_a_browser(pages, program):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program("chromium", "chromium-browser", "google-chrome"))
        for path, width in [(path, width) for path in pages for width in (1280, 420)]:
            page, fetched, problems = browser.new_page(viewport={"width": width, "height": 900}), [], []
            page.on("request", lambda request, fetched=fetched: fetched.append(request.url))
            page.on("dialog", problems.append)
            page.on("console", problems.append)
            page.goto(path.as_uri())
            assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()] and problems == []
            assert page.evaluate("document.images.length > 3 && [...document.images].every(i => i.naturalWidth > 100)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert (NODE in page.inner_text("body")) == (path == pages[0])
        browser.close()


@pytest.mark.parametrize("command", ["--help", "train --help", "search --help", "preset mutual", "status RUN"])
def test_light_commands_do_not_import_torch(run, command):
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    script += "from ktg_fast.cli import main; main()"
    words = [str(run) if word == "RUN" else word for word in command.split()]
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith("\nFalse\n")


def test_the_result_is_what_the_table_shows(run):
    result = TrainResult.read(run)
    assert result.accuracy == result.ensemble["accuracy"] and result.disagreement[0][0] == 0
    assert "holdout split at epoch 6, seed 0" in cli("status", run)


def test_evaluate_never_passes_training_images_off_as_held_out(tmp_path):
    class_folders(tmp_path / "photos", 10)
    train(preset("independent", ["resnet8"]), tmp_path / "photos", tmp_path / "run", epochs=1, batch_size=8)
    shutil.copytree(tmp_path / "photos", tmp_path / "moved")
    assert "on 4 images (split: holdout)" in cli("evaluate", tmp_path / "run", "--data", tmp_path / "moved")
    picture(tmp_path / "photos/green/another.jpg", "green")
    assert "on 4 images (split: holdout)" in cli("evaluate", tmp_path / "run")  # the new picture is a training image


def test_a_files_name_says_what_it_holds(run, tmp_path):
    for name in ("table.csv", "report.pdf", "result.json"):
        assert "end the name in .html" in cli("report", run, "--out", tmp_path / name, code=1)
    for command in ("search", "compare mutual"):
        assert "a job writes a folder" in cli(command, "--out", tmp_path / "best.yaml", code=2)
    assert not list(tmp_path.iterdir())


def test_a_model_too_large_for_onnx_is_refused(run, tmp_path):
    pytest.importorskip("onnxscript")
    classifier = Classifier.load(run, device="cpu")
    classifier.register_buffer("table", torch.zeros(1).expand(1 << 29))
    with pytest.raises(InputError, match=r"model\.onnx: an ONNX file holds at most 2 GiB"):
        classifier.export(tmp_path / "model.onnx")


WILD = {"model": TINY, "training": {"lr": 1e9, "weight_decay": 1000}}
QUICK = {"epochs": 4, "batch_size": 16, "allow_code": True, "schedule": "cosine"}


def test_a_run_that_diverged_says_so(tmp_path):
    with pytest.raises(ktg_fast.DivergedError):
        train(graph_of({"a": WILD}, "label a"), colours(), tmp_path, **QUICK)
    assert 'failed: node "a" diverged in epoch 1' in cli("status", tmp_path)
    assert "diverged in epoch 1" in ktg_fast.report(tmp_path).read_text()


def test_no_gain_is_claimed_over_a_run_that_failed(tmp_path):
    def blind(num_classes):
        return torch.nn.Sequential(torch.nn.Threshold(9, 0), *tiny(num_classes))

    nodes = {"calm": TINY, "wild": WILD, "blind": "blind", "twin": TINY}
    graphs = {name: graph_of({"a": node}, "label a") for name, node in nodes.items()}
    result = ktg_fast.compare(
        graphs, colours(), tmp_path, seeds=2, baselines=False, models={"blind": blind}, recipe="accv", **QUICK
    )
    assert result.accuracy["calm"].values == [1, 1]
    stored = json.loads((tmp_path / "result.json").read_text())
    for gains in (result.gains, stored["gains"]):
        assert [(a, b) for a in gains for b in gains[a]] == [("calm", "twin")]
    assert stored["failed"]["blind"] == "seed 0 only guesses, seed 1 only guesses"
    for text in (cli("status", tmp_path), re.sub('base64,[^"]*', "", ktg_fast.report(tmp_path).read_text())):
        assert "better" not in text and "wild (failed)" in text and "wild (seed 0 diverged, seed 1 diverged)" in text


def test_a_large_graphs_report_has_a_bounded_number_of_charts(tmp_path):
    train(preset("mutual", [TINY], 17), colours(train=16), tmp_path, **QUICK | {"epochs": 1})
    text = ktg_fast.report(tmp_path).read_text()
    assert "Every edge at epoch 1" in text and text.count("<img") == 14


def test_help_gives_each_options_type():
    text = cli("search --help")
    for option, kind in {"epochs": "INTEGER", "lr": "NUMBER", "milestones": "EPOCHS", "pruner": "NAME"}.items():
        assert re.search(rf"--{option} +{kind} ", text)
