"""Kills, signals, full disks and damaged files lose nothing and change no result."""

import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import ktg_fast
from ktg_fast import Epoch, InputError, Interrupted, Step, StorageError, preset, train
from ktg_fast.training import checkpoint
from ktg_fast.training.records import read_metrics

from .parts import DROPPING, TINY, class_folders, colours, colours_file, same_weights, start_cli, weights_of
from .processes import exit_code, start, wait_until

OPTIONS = {
    "epochs": 3,
    "batch_size": 16,
    "allow_code": True,
    "schedule": "cosine",
    "deterministic": True,
    "device": "cpu",
}


def staged():
    """A stage, a teacher to pre-train, dropout, rising gates and three kinds of optimizer."""
    document = preset("born-again", [DROPPING], 2).to_dict()
    document["nodes"] |= {
        "peer": {"model": DROPPING, "training": {"optimizer": "adamw"}},
        "slow": {"model": TINY, "training": {"optimizer": "nadam"}},
        "elder": {"model": TINY},
    }
    lessons = [("label", "peer"), ("elder", "peer"), ("peer", "student"), ("student", "slow")]
    document["edges"] += [{"from": source, "to": to, "gate": "linear"} for source, to in lessons]
    return document


@pytest.fixture
def saving_often(monkeypatch):
    monkeypatch.setattr(checkpoint, "SAVING_SHARE", 1e9)


def outcome(folder):
    history = [(epoch.losses, epoch.nodes, epoch.gates, epoch.lr) for epoch in read_metrics(folder)]
    return json.loads((folder / "result.json").read_text()), history


def assert_same_run(a, b):
    assert same_weights(weights_of(a), weights_of(b)) and outcome(a) == outcome(b)


def train_until_killed(folder, where, count, device):
    """SIGKILL at the count-th step, or in the count-th write: with the file half written, or between renames."""
    checkpoint.SAVING_SHARE = 1e9
    calls = iter(range(1, 10**6))

    def due():
        return next(calls) == count

    def on_event(event):
        if where == "step" and isinstance(event, Step) and due():
            os.kill(os.getpid(), signal.SIGKILL)

    def fsync(descriptor):
        if due():
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    def replace(self, target):
        return os.kill(os.getpid(), signal.SIGKILL) if due() else os.rename(self, target)  # noqa: PTH104

    if where == "write":
        os.fsync = fsync
    elif where == "rename":
        Path.replace = replace
    train(staged(), colours(), folder, callbacks=[on_event], **OPTIONS | {"device": device})


def test_twenty_kills_change_nothing(tmp_path, monkeypatch, device):
    options = OPTIONS | {"device": device}
    monkeypatch.setenv("KTG_FAST_CACHE", str(tmp_path / "cache"))
    train(staged(), colours(), tmp_path / "whole", **options)
    moments, resumed_steps = random.Random(0), []
    for number in range(20 if device == "cpu" else 3):
        where, most = [("step", 54), ("write", 21), ("rename", 28)][number % 3]
        folder = tmp_path / str(number)
        monkeypatch.setenv("KTG_FAST_CACHE", str(tmp_path / f"cache{number}"))
        assert exit_code(start(train_until_killed, folder, where, moments.randint(1, most), device)) == -signal.SIGKILL
        seen = []
        train(staged(), colours(), folder, callbacks=[seen.append], **options)
        resumed_steps.append(sum(isinstance(event, Step) for event in seen))
        assert_same_run(folder, tmp_path / "whole")
    assert min(resumed_steps) < 54 and (
        device != "cpu" or any(steps % 18 for steps in resumed_steps)
    )  # from checkpoints


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("at", [8, 12])  # within an epoch, and just before an evaluation
def test_a_signal_saves_at_that_very_step(tmp_path, number, at):
    graph, seen = preset("mutual", [DROPPING]), []
    train(graph, colours(), tmp_path / "whole", **OPTIONS)

    def interrupt(event):
        if isinstance(event, Step) and event.step == at:
            signal.raise_signal(number)

    with pytest.raises(Interrupted):
        train(graph, colours(), tmp_path / "run", callbacks=[interrupt], **OPTIONS)
    train(graph, colours(), tmp_path / "run", callbacks=[seen.append], **OPTIONS)
    assert [event.step for event in seen if isinstance(event, Step)] == list(range(at + 1, 19))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_command_stops_on_sigterm_and_says_how_to_go_on(tmp_path):
    process = start_cli(
        f"train mutual --models {TINY} --epochs 5000 --data", colours_file(tmp_path), "--out", tmp_path / "run"
    )
    try:
        wait_until((tmp_path / "run/metrics.jsonl").exists)
    finally:
        process.terminate()
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 130 and "run the same command to continue" in output and "Traceback" not in output
    assert (tmp_path / "run/checkpoint.safetensors").exists()


def stop_after_epoch(number):
    def stop(event):
        if isinstance(event, Epoch) and event.epoch == number:
            raise LookupError("the caller has had enough")

    return stop


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))


def change_the_step(path):
    path.write_bytes(path.read_bytes().replace(b'step\\": 12', b'step\\": 13'))


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 999), zero_the_end, change_the_step])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, saving_often, caplog, damage):
    graph = preset("mutual", [DROPPING])
    train(graph, colours(), tmp_path / "whole", **OPTIONS)
    with pytest.raises(LookupError):
        train(graph, colours(), tmp_path / "run", callbacks=[stop_after_epoch(3)], **OPTIONS)
    damage(tmp_path / "run/checkpoint.safetensors")
    shutil.copytree(tmp_path / "run", tmp_path / "worse")
    train(graph, colours(), tmp_path / "run", **OPTIONS)
    assert "continuing from the checkpoint before it" in caplog.text
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    os.truncate(tmp_path / "worse/checkpoint.previous.safetensors", 0)
    with pytest.raises(InputError, match="delete it to train this run again"):
        train(graph, colours(), tmp_path / "worse", **OPTIONS)


def test_damaged_teachers_weights_and_samples_are_not_used(tmp_path, cache):
    graph = preset("distillation", [TINY])
    train(graph, colours(), tmp_path / "first", **OPTIONS)
    zero_the_end(next(cache.rglob("teacher.safetensors")))
    train(graph, colours(), tmp_path / "second", **OPTIONS)
    assert_same_run(tmp_path / "first", tmp_path / "second")
    for name in ("weights/student", "samples"):
        zero_the_end(tmp_path / f"first/{name}.safetensors")
    with pytest.raises(InputError, match=r"student\.safetensors: is damaged"):
        ktg_fast.Classifier.load(tmp_path / "first", allow_code=True)
    assert "samples.safetensors: is damaged" in ktg_fast.report(tmp_path / "first").read_text()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode
    ):
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with (disk / "ballast").open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(4096))


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, small_disk, saving_often):
    graph, seen = preset("mutual", [DROPPING]), []
    train(graph, colours(), tmp_path / "whole", **OPTIONS)

    def squeeze(event):
        if isinstance(event, Epoch) and event.epoch == 2:
            fill(small_disk)

    with pytest.raises(StorageError, match="No space left on device"):
        train(graph, colours(), small_disk / "run", callbacks=[squeeze], **OPTIONS)
    (small_disk / "ballast").unlink()
    train(graph, colours(), small_disk / "run", callbacks=[seen.append], **OPTIONS)
    assert seen[0] == Step("train", 7, 18)
    assert_same_run(small_disk / "run", tmp_path / "whole")


def test_a_full_disk_keeps_the_study(small_disk):
    options = OPTIONS | {"trials": 14, "target": TINY, "models": [TINY], "nodes": 2, "reruns": 0}

    def squeeze(event):
        if isinstance(event, Epoch) and event.run == "trial 6":
            fill(small_disk)

    with pytest.raises(StorageError, match="No space left on device"):
        ktg_fast.search(colours(), small_disk / "search", callbacks=[squeeze], **options)
    (small_disk / "ballast").unlink()
    result = ktg_fast.search(colours(), small_disk / "search", **options)
    assert len(result.trials) == 14 and {trial["state"] for trial in result.trials} == {"COMPLETE", "PRUNED"}


def test_a_full_disk_leaves_no_half_cache(tmp_path, small_disk, monkeypatch):
    monkeypatch.setenv("KTG_FAST_CACHE", str(small_disk))
    class_folders(tmp_path / "data")
    data = ktg_fast.open_data(tmp_path / "data")
    small = data.read_train((8, 8)).fingerprint
    with pytest.raises(StorageError, match="No space left on device"):
        data.read_train((300, 300))
    assert len(list(small_disk.rglob("*.npy*"))) == 1 and data.read_train((8, 8)).fingerprint == small
