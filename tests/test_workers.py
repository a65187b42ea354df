"""Many workers on one search, with real processes, real kills, a real PostgreSQL and a real Dask cluster."""

import itertools
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import pytest

from ktg_fast import Epoch, Interrupted, Space, Step, StorageError, search, status
from ktg_fast.jobs import is_held
from ktg_fast.searching.scale_out import worker_devices
from ktg_fast.training import checkpoint

from .parts import DROPPING, ROOT, TINY, cli, colours_file, start_cli
from .processes import exit_code, start, wait_until
from .test_search import SMALL, epochs_by_run, hard, study_in
from .test_space import drawn

PASSWORD = "s3cret-w0rd"


def assert_whole(folder, trials):
    stored = json.loads((folder / "result.json").read_text())
    expected = [graph.to_dict() for graph in drawn(Space.of_papers(2, TINY, [TINY, DROPPING]), most=trials).values()]
    assert [trial["graph"] for trial in stored["trials"]] == expected
    assert {row["state"] for row in stored["trials"] + stored["reruns"]} <= {"COMPLETE", "PRUNED"}
    assert {int(path.name) for path in (folder / "trials").iterdir()} == {
        leader["number"] for leader in stored["leaders"]
    }
    return stored


def work(folder, log, signal_at=None, **options):
    """Log each epoch, and signal this process when it reaches (run, step)."""
    checkpoint.SAVING_SHARE = 1e9

    def on_event(event):
        if isinstance(event, Epoch):
            with log.open("a") as file:
                file.write(f"{event.run}/{event.epoch}\n")
        if signal_at and isinstance(event, Step) and (event.run, event.step) == signal_at[:2]:
            os.kill(os.getpid(), signal_at[2])

    try:
        search(hard(), folder, callbacks=[on_event], **SMALL | options)
    except Interrupted:
        os._exit(130)


def test_eight_workers_start_at_once_and_spend_exactly_the_budget(tmp_path):
    workers = [start(work, tmp_path / "search", tmp_path / "log", trials=40, reruns=1, parallel=1) for _ in range(8)]
    assert [exit_code(worker) for worker in workers] == [0] * 8
    assert len(assert_whole(tmp_path / "search", 40)["reruns"]) == 3
    assert len({trial.user_attrs["worker"] for trial in study_in(tmp_path / "search").trials}) > 2
    epochs = (tmp_path / "log").read_text().splitlines()
    assert len(epochs) == len(set(epochs)) and any(line.startswith("teacher") for line in epochs)  # nothing ran twice


@pytest.mark.parametrize(
    ("number", "code", "next_step"), [(signal.SIGKILL, -9, 4), (signal.SIGTERM, 130, 6), (signal.SIGINT, 130, 6)]
)
def test_the_same_call_carries_on_from_the_checkpoint(tmp_path, number, code, next_step):
    options = {"trials": 6, "pruner": "none", "parallel": 2}
    assert exit_code(start(work, tmp_path / "search", tmp_path / "log", ("trial 3", 5, number), **options)) == code
    assert "RUNNING" in {trial.state.name for trial in study_in(tmp_path / "search").trials}
    resumed, whole = [], []
    search(hard(), tmp_path / "search", callbacks=[resumed.append], lease=1e6, **SMALL | options)  # no lease runs out
    search(hard(), tmp_path / "whole", callbacks=[whole.append], **SMALL | options)
    assert next(e.step for e in resumed if isinstance(e, Step) and e.run == "trial 3") == next_step
    assert epochs_by_run(resumed)["trial 3"] == epochs_by_run(whole)["trial 3"][1:]
    assert assert_whole(tmp_path / "search", 6)["trials"] == assert_whole(tmp_path / "whole", 6)["trials"]


def test_a_worker_that_wakes_from_a_pause_changes_nothing(tmp_path):
    options = {"trials": 5, "pruner": "none", "parallel": 1, "lease": 1}
    sleeper = start(work, tmp_path / "search", tmp_path / "log", ("trial 1", 5, signal.SIGSTOP), **options)
    try:
        wait_until(lambda: Path(f"/proc/{sleeper.pid}/stat").read_text().split()[2] == "T")
        search(hard(), tmp_path / "search", **SMALL | options)
        before = assert_whole(tmp_path / "search", 5), study_in(tmp_path / "search").trials
    finally:
        os.kill(sleeper.pid, signal.SIGCONT)
    assert exit_code(sleeper) == 0
    assert (assert_whole(tmp_path / "search", 5), study_in(tmp_path / "search").trials) == before


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_worker_that_falls_silent_over_a_teacher_holds_nobody_up(tmp_path, number):
    options = {"trials": 3, "pruner": "none", "parallel": 1, "lease": 1, "first": ["distillation"]}
    sleeper = start(work, tmp_path / "search", tmp_path / "log", (f"teacher {TINY}", 5, number), **options)
    try:
        wait_until(lambda: not sleeper.is_alive() or Path(f"/proc/{sleeper.pid}/stat").read_text().split()[2] == "T")
        assert exit_code(start(work, tmp_path / "search", tmp_path / "other", **options), 60) == 0
        teachers = {path: path.read_bytes() for path in tmp_path.glob("search/teachers/*/*.safetensors")}
    finally:
        if sleeper.is_alive():
            os.kill(sleeper.pid, signal.SIGCONT)
    assert exit_code(sleeper) == (0 if number == signal.SIGSTOP else -9)
    assert teachers == {path: path.read_bytes() for path in tmp_path.glob("search/teachers/*/*.safetensors")}
    assert status(tmp_path / "search").trials == search(hard(), tmp_path / "whole", **SMALL | options).trials


def test_each_visible_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    assert worker_devices("auto", None) == ["cuda:0", "cuda:1", "cuda:2"] and worker_devices("cuda", 4)[3] == "cuda:0"
    assert worker_devices("cuda:1", None) == ["cuda:1"] and worker_devices("cpu", 2) == ["cpu", "cpu"]


@pytest.mark.slow
def test_one_command_starts_local_workers(tmp_path, device):
    def hold_back(event):
        if event == Step("trial 0", 1, 9):
            wait_until(lambda: len(study_in(tmp_path).trials) > 2)

    search(hard(), tmp_path, trials=8, workers=2, parallel=1, callbacks=[hold_back], **SMALL | {"device": device})
    assert_whole(tmp_path, 8)
    assert len({trial.user_attrs["worker"] for trial in study_in(tmp_path).trials}) == 2


@pytest.fixture
def server(program):
    """A PostgreSQL server's URL, and functions that stop and start it."""
    pytest.importorskip("psycopg")
    tools = Path(program("initdb", *map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")))).parent
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def run(tool, *words):
            subprocess.run(
                [tools / tool, "-D", f"{folder}/db", *words],
                user=user,
                cwd=folder,
                check=True,
                stdout=subprocess.DEVNULL,
            )

        run("initdb", "-U", "ktg", "-A", "scram-sha-256", "--pwfile", f"{folder}/password", "--no-sync")
        up = partial(
            run, "pg_ctl", "-w", "-l", f"{folder}/log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F", "start"
        )
        down = partial(run, "pg_ctl", "-w", "-m", "immediate", "stop")
        up()
        try:
            yield f"postgresql://ktg:{PASSWORD}@127.0.0.1:{port}/postgres", down, up
        finally:
            down()


@pytest.fixture
def postgres(server):
    return server[0]


@pytest.mark.slow
def test_a_database_that_restarts_is_waited_for_but_not_for_ever(tmp_path, server, caplog, monkeypatch):
    url, down, up = server
    restarts = []

    def restart(event):
        if event in (Step("trial 1", 2, 9), Step("trial 4", 2, 9)):
            down()
            restarts.append(threading.Timer(1, up))
            restarts[-1].start()

    options = SMALL | {"storage": url, "parallel": 1}
    try:
        search(hard(), tmp_path / "patient", trials=6, callbacks=[restart], **options)
    finally:
        for timer in restarts:
            timer.join()
    assert_whole(tmp_path / "patient", 6)
    assert caplog.text.count("trying again for 300 seconds") == 2 and PASSWORD not in caplog.text

    monkeypatch.setattr("ktg_fast.searching.storage.PATIENCE", 1)
    with pytest.raises(StorageError, match="The same command continues"):
        search(
            hard(), tmp_path / "lost", trials=4, callbacks=[lambda e: e == Step("trial 1", 2, 9) and down()], **options
        )
    up()
    shutil.copytree(tmp_path / "lost", tmp_path / "copy")
    for name, trials in (("copy", 6), ("lost", 4)):
        search(hard(), tmp_path / name, trials=trials, **options)
        assert_whole(tmp_path / name, trials)


@pytest.mark.slow
def test_a_batch_cluster_on_postgresql(tmp_path, postgres):
    out = tmp_path / "search"
    command = ["search --data", colours_file(tmp_path, train=128, classes=16), "--out", out]
    command += [
        f"--target {TINY} --models {TINY},{DROPPING} --nodes 2 --trials 40 --epochs 3 --batch-size 32 --reruns 1"
    ]
    outputs = [cli(*command, "--storage", postgres.replace(PASSWORD, PASSWORD + "x"), code=1)]
    assert "password authentication failed" in outputs[0] and not out.exists()
    workers = [start_cli(*command, "--storage", postgres) for _ in range(3)]
    try:
        wait_until(lambda: len(list(out.glob("workers/*.beat"))) == 3 and (out / "standings.json").exists())
        workers[0].kill()
        outputs += [cli("status", out), cli("report", out), *(worker.communicate(timeout=240)[0] for worker in workers)]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [-9, 0, 0], outputs
    assert_whole(out, 40)
    outputs.append(cli(*command, code=1))
    assert "storage was" in outputs[-1] and not (out / "study.journal").exists()
    written = [path.read_bytes().decode(errors="ignore") for path in out.rglob("*") if path.is_file()]
    assert not any(PASSWORD in text for text in outputs + written)


@pytest.fixture
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=2, memory_limit=0, silence_logs=logging.CRITICAL, **options
    ) as cluster:
        yield cluster


@pytest.mark.slow
def test_a_dask_cluster(tmp_path, cluster):
    events = []
    result = search(
        hard(), tmp_path, trials=60, parallel=1, dask=cluster.scheduler_address, callbacks=[events.append], **SMALL
    )
    assert result.best == assert_whole(tmp_path, 60)["best"]
    assert len({trial.user_attrs["worker"] for trial in study_in(tmp_path).trials}) == 2
    assert not any(isinstance(event, Step) for event in events)  # nothing was trained here


ENDLESS = SMALL | {"epochs": 100_000, "trials": 9, "parallel": 1, "pruner": "none"}


def loops(folder):
    return {path.stem for path in folder.glob("workers/*.lock") if is_held(path)}


@pytest.mark.slow
def test_dask_workers_come_and_go_with_one_loop_each_and_ctrl_c_reaches_them(tmp_path, cluster):
    def story():
        while len(first := loops(tmp_path)) < 2:
            yield
        cluster.scale(1)
        while len(loops(tmp_path)) > 1:
            yield
        for _ in range(6):  # time for the survivor to start a second loop
            yield
        assert len(loops(tmp_path)) == 1
        cluster.scale(2)
        while not loops(tmp_path) - first:
            yield
        signal.raise_signal(signal.SIGINT)

    steps, calls = story(), itertools.count()

    def advance(event):
        assert next(calls) < 240, "it never happened"
        next(steps, None)

    with pytest.raises(Interrupted):
        search(hard(), tmp_path, dask=cluster.scheduler_address, callbacks=[advance], **ENDLESS)
    assert not loops(tmp_path) and list(tmp_path.glob("trials/*/checkpoint.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_dask_scheduler_ends_the_search(tmp_path, monkeypatch, number):
    pytest.importorskip("distributed")
    monkeypatch.setattr("ktg_fast.searching.scale_out.SCHEDULER_SILENCE", 3)
    file, out = tmp_path / "scheduler.json", tmp_path / "search"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    scheduler, worker = (
        subprocess.Popen([sys.executable, "-m", "dask", *words, *common], cwd=ROOT, stderr=subprocess.PIPE, text=True)
        for words in (["scheduler", "--port", "0"], ["worker", "--no-nanny", "--nthreads", "1"])
    )
    try:
        assert any("Registered to" in line for line in worker.stderr)
        with pytest.raises(StorageError, match="lost the scheduler"):
            lose = [lambda _: loops(out) and scheduler.send_signal(number)]
            search(hard(), out, dask=json.loads(file.read_text())["address"], callbacks=lose, **ENDLESS)
        assert not loops(out)
    finally:
        for process in (scheduler, worker):
            process.kill()
            process.communicate()
