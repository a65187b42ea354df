"""What earlier releases stored still opens. Each folder of samples is named for its format."""

import json
import re
import shutil

import numpy as np
import pytest

import ktg_fast
from ktg_fast import Classifier, Graph, InputError, Settings, Step
from ktg_fast.models.weights import read_tensors, write_tensors

from .parts import ROOT, TINY, cli, graph_of

ACCURACY = {"format1": 0.75, "format2": 0.75}
# How the samples were made, in this order, from inside their folder. `stopped` got SIGINT at step 9.
SHARED = "--data colours.npz --epochs 2 --batch-size 16 --schedule cosine --precision fp32 --device cpu --allow-code"
RUN = f"train distillation --models tests.parts:tiny {SHARED} --out"
SEARCH = (
    f"search --target tests.parts:tiny --models tests.parts:tiny --nodes 2 --leaders 2 --reruns 1 {SHARED} --out search"
)
COMPARE = f"compare run/graph.yaml --no-baselines {SHARED} --out compare"


@pytest.fixture(params=ACCURACY)
def stored(request, tmp_path, monkeypatch, cache):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / request.param, tmp_path / request.param))
    return tmp_path / request.param


def test_a_finished_run_opens_whole(stored):
    result = ktg_fast.TrainResult.read(stored / "run")
    assert (result.accuracy, list(result.nodes)) == (ACCURACY[stored.name], ["student", "teacher"])
    assert Graph.load("run/graph.yaml").frozen == ("teacher",) and Settings.load("run/settings.yaml").epochs == 2
    assert Classifier.load("run", allow_code=True).evaluate("colours.npz")["accuracy"] == ACCURACY[stored.name]
    assert f"{100 * ACCURACY[stored.name]:.2f}%" in cli(RUN, "run")
    assert "Attention maps" in ktg_fast.report("run").read_text()


def test_a_stopped_run_goes_on_from_its_checkpoint(stored):
    seen = []
    result = ktg_fast.train(
        "stopped/graph.yaml",
        "colours.npz",
        "stopped",
        "stopped/settings.yaml",
        allow_code=True,
        callbacks=[seen.append],
    )
    assert [event.step for event in seen if isinstance(event, Step) and event.run == "train"] == [10, 11, 12]
    assert result.accuracy == pytest.approx(ACCURACY[stored.name], abs=0.04)


def test_a_search_and_a_comparison_carry_on(stored):
    before = ktg_fast.status("search")
    assert len(before.trials) == 4 and before.graph.target == "target"
    cli(SEARCH, "--trials 6")
    after = ktg_fast.status("search")
    assert after.trials[:4] == before.trials and len(after.trials) == 6
    assert "over 3 seeds" in cli(COMPARE, "--seeds 3")
    assert ktg_fast.Comparison.read(stored / "compare").accuracy["graph"].values[0] == ACCURACY[stored.name]


@pytest.mark.parametrize("stored", ["format1"], indirect=True)
def test_weights_that_left_their_folder_keep_the_holdout_of_their_format(stored, caplog):
    arrays = np.load("colours.npz")
    np.savez("no-test.npz", x_train=arrays["x_train"], y_train=arrays["y_train"])
    teacher = {"model": TINY, "weights": shutil.copy("run/weights/teacher.safetensors", stored / "copy.safetensors")}
    nodes = {"s": {"model": TINY}, "t": teacher}
    ktg_fast.train(graph_of(nodes, "label s", "t s"), "no-test.npz", "new", epochs=1, allow_code=True)
    assert json.loads((stored / "new/job.json").read_text())["by_position"]
    ktg_fast.search("colours.npz", "ranked", space={"nodes": nodes}, trials=1, epochs=1, allow_code=True)
    assert "trains its own twin" in caplog.text


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("run/job.json", "status run"),
        ("run/result.json", "status run"),
        ("run/metrics.jsonl", "report run"),
        ("run/graph.yaml", "draw run/graph.yaml"),
        ("run/settings.yaml", "train --settings run/settings.yaml"),
        ("run/weights/student.safetensors", "export run --allow-code"),
        ("stopped/checkpoint.safetensors", f"{RUN} stopped"),
        ("search/result.json", "status search"),
        ("search/job.json", SEARCH),
    ],
)
def test_a_newer_format_is_refused_by_name(stored, name, command):
    path = stored / name
    if path.suffix == ".safetensors":
        tensors, notes = read_tensors(path)
        write_tensors(path, tensors, notes | {"format": 3})
    else:
        path.write_text(re.sub(r'(format"?: )[12]', r"\g<1>3", path.read_text()))
    before = path.read_bytes()
    assert f"{name}: has format 3, and this ktg_fast reads up to 2" in cli(command, code=1)
    assert path.read_bytes() == before


def test_another_programs_result_is_not_taken_for_ours(stored):
    (stored / "run/result.json").write_text(json.dumps({"accuracy": 1}))
    with pytest.raises(InputError, match="no format version"):
        ktg_fast.TrainResult.read(stored / "run")
