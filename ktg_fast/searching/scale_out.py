"""More workers: a process for each local device, or one on each worker of a Dask cluster."""

import logging
import os
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ..data.sources import DATA_SETS
from ..errors import InputError, Interrupted, KtgError, StorageError, first_line, import_extra
from ..graph import GATES
from ..hardware import core_count
from ..jobs import JOB, holding, is_held, lock_in
from ..lease import anyone_alive
from ..loss.custom import EDGE_LOSSES, PENALTIES
from ..models.registry import MODELS
from .request import SearchRequest
from .standings import status
from .storage import Storage
from .worker import Worker

log = logging.getLogger(__name__)
REGISTRIES: tuple[dict[str, Any], ...] = (GATES, MODELS, DATA_SETS, EDGE_LOSSES, PENALTIES)
SCHEDULER_SILENCE = 60  # seconds after which a Dask scheduler counts as lost
_SAVING = 30  # seconds for which Dask's workers are waited for at the end
_POLL = 0.5
_CHILD = "from ktg_fast.searching.scale_out import child_main; child_main()"


class Assignment:
    """A request for another process. It is opaque, so that Dask's logs never show the storage's password."""

    def __init__(self, request: SearchRequest, folder: Path, storage: Storage) -> None:
        self._registered = cloudpickle.dumps(REGISTRIES)
        self._job = cloudpickle.dumps((request, folder.resolve(), storage))

    def carry_out(self, wait_for_stop: Callable[[], object]) -> None:
        for registry, entries in zip(REGISTRIES, cloudpickle.loads(self._registered), strict=True):
            registry.update(entries | registry)
        request, folder, storage = cloudpickle.loads(self._job)
        worker = Worker(request.resolve(folder), folder, storage)

        def watch() -> None:
            wait_for_stop()
            worker.runtime.stop.set()

        with suppress(Interrupted), worker.runtime.running():
            threading.Thread(target=watch, daemon=True).start()
            worker.run()


def on_device(request: SearchRequest, device: str) -> SearchRequest:
    return replace(request, settings=request.settings.having(device=device))


def worker_devices(device: str, workers: int | None) -> list[str]:
    """By default, one worker for each visible GPU."""
    if workers is not None and not 1 <= workers <= 256:
        raise InputError(f"workers: give 1 to 256, not {workers}")
    gpus = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    return [f"cuda:{k % gpus}" if gpus else device for k in range(workers or gpus or 1)]


def child_main() -> None:
    """Stops, after saving, when the parent closes the pipe or dies."""
    logging.basicConfig(format="worker: %(message)s")
    try:
        cloudpickle.load(sys.stdin.buffer).carry_out(lambda: os.read(0, 1))
    except KtgError as error:
        log.error("%s", error)
        sys.exit(1)
    except (KeyboardInterrupt, EOFError):
        sys.exit(130)


@contextmanager
def local_workers(request: SearchRequest, folder: Path, storage: Storage, devices: Sequence[str]) -> Iterator[None]:
    """If one of these dies, the others take over its trials."""
    threads = max(1, core_count() // (len(devices) + 1))
    environment = os.environ | {
        "OMP_NUM_THREADS": str(threads),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    children = [
        subprocess.Popen([sys.executable, "-c", _CHILD], stdin=subprocess.PIPE, env=environment) for _ in devices
    ]
    try:
        for child, device in zip(children, devices, strict=True):
            assert child.stdin is not None
            cloudpickle.dump(Assignment(on_device(request, device), folder, storage), child.stdin)
            child.stdin.flush()
        yield
    finally:
        for child in children:
            child.terminate()
        for child in children:
            child.communicate()


def _on_dask_worker(assignment: Assignment, client_lock: Path) -> None:
    """Stops, after saving, once the client lets go of its lock. That word needs no scheduler."""
    if not client_lock.exists():
        raise InputError(f"--dask: a worker does not see {client_lock.parents[1]}; put --out on a shared file system")

    def wait_for_stop() -> None:
        while is_held(client_lock):
            time.sleep(_POLL)

    assignment.carry_out(wait_for_stop)


def _keep_busy(client: Any, worker: Worker, task: tuple[Any, ...]) -> None:
    """Keep one loop on each Dask worker, as they come and go, until the search ends or is stopped."""
    loops: dict[str, Any] = {}
    while not worker.runtime.stop.is_set():
        try:
            present = client.nthreads(callback_timeout=SCHEDULER_SILENCE)
            for address in loops.keys() - present.keys():
                loops.pop(address)  # Dask forgets the task with its future
            for address in present.keys() - loops.keys():
                loops[address] = client.submit(*task, workers=[address], pure=False)
        except Exception as error:  # Dask reports a lost scheduler in many ways
            raise StorageError(
                f"--dask: lost the scheduler ({first_line(error)}). Start one, and run the same command to continue"
            ) from error
        # One that returns has seen the search end. One that fails leaves its trials to the others.
        states = {loop.status for loop in loops.values()}
        if "finished" in states:
            return
        if states == {"error"}:
            next(iter(loops.values())).result(SCHEDULER_SILENCE)
        worker.runtime.emit(status(worker.folder).progress)
        worker.runtime.stop.wait(_POLL)
    raise Interrupted


def run_on_dask(address: str, request: SearchRequest, worker: Worker, storage: Storage) -> None:
    """`worker` has checked the job here, and runs no trials itself. Every Dask worker must see the folder and data."""
    distributed, folder = import_extra("distributed", "dask"), worker.folder.resolve()
    try:
        client = distributed.Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--dask: cannot reach a scheduler at {address}: {first_line(error)}") from error
    lock = folder / "workers" / f"{uuid.uuid4().hex}.client"
    try:
        if not client.nthreads():
            raise InputError(f"--dask: the scheduler at {address} has no workers; start some")
        if not all(client.run(os.path.exists, str(folder / JOB)).values()):
            raise InputError(f"--dask: not every worker sees {worker.folder}; put --out on a shared file system")
        with holding(lock_in(lock.parent, lock.name)):
            _keep_busy(client, worker, (_on_dask_worker, Assignment(request, folder, storage), lock))
    finally:
        lock.unlink(missing_ok=True)
        deadline = time.monotonic() + _SAVING
        while anyone_alive(folder) and time.monotonic() < deadline:
            time.sleep(_POLL)
        with suppress(TimeoutError):
            client.close(timeout=5)
