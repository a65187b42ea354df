import os
import shutil
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate] if HAS_CUDA else list(Phase),  # shrinking would use up a GPU's time
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_CUDA:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["KTG_FAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_registries():
    """What one test registers must not be sent to the next one's workers."""
    from ktg_fast.searching.scale_out import REGISTRIES

    with ExitStack() as stack:
        for registry in REGISTRIES:
            stack.enter_context(patch.dict(registry))
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache for one test."""
    monkeypatch.setenv("KTG_FAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def kernel_device(request):
    """Where the Triton kernels run. One process cannot both interpret and compile them."""
    pytest.importorskip("triton")
    if request.param == "interpreter" and HAS_CUDA:
        pytest.skip("the kernels run on the GPU instead")
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    return request.param


@pytest.fixture(
    params=[
        "torch",
        "triton",
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
        pytest.param("triton-cuda", marks=pytest.mark.gpu),
    ],
    scope="session",
)
def backend(request):
    """A back end's name, and the device to try it on."""
    name, _, on = request.param.partition("-")
    if name == "triton":
        pytest.importorskip("triton")
        if HAS_CUDA and not on:
            pytest.skip("the kernels run on the GPU instead")
    return name, on or "cpu"


@pytest.fixture(scope="session")
def program():
    """Finds a system program. CI installs them all, so there a missing one is a failure."""

    def find(*names):
        found = next(filter(None, map(shutil.which, names)), None)
        if found is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
        return found

    return find
