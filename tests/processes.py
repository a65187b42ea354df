"""Real processes that start quickly: they are forked from a server that has already imported torch."""

import multiprocessing
import os
import time

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.parts", "ktg_fast.searching.api", "torch._dynamo", "scipy.stats"])


def _enter(environment, function, args, kwargs):
    os.environ.update(environment)
    function(*args, **kwargs)


def start(function, *args, **kwargs):
    process = _CONTEXT.Process(target=_enter, args=(dict(os.environ), function, args, kwargs), daemon=True)
    process.start()
    return process


def exit_code(process, timeout=180):
    process.join(timeout)
    if process.is_alive():
        process.kill()
        raise AssertionError("the process hangs")
    return process.exitcode


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
