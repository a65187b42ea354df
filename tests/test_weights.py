"""Weight files as people really save them, damaged ones, and the libraries' own."""

import argparse
import collections
import datetime
import enum
import functools
import subprocess
import types
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ktg_fast import Classifier, InputError, build_model, train
from ktg_fast.models import blueprint_for
from ktg_fast.models.weights import DamagedFile, fitted, read_tensors, read_weights, write_tensors

from .parts import colours, graph_of, same_weights, tiny


def loaded(path, module):
    return fitted(read_weights(path)[0], module.state_dict(), path)


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


class Mode(enum.Enum):
    FAST = 1


class AttributeDict(dict):
    pass


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


BESIDE = {
    "arguments": argparse.Namespace(lr=0.1, data=Path("/data"), mode=Mode.FAST),
    "paths": [Path("a"), PureWindowsPath("C:/a")],
    "numpy": {"best": np.float32(0.7), np.int64(3): np.arange(4), "rng": np.random.RandomState(0).get_state()},
    "containers": [collections.defaultdict(list, a=[1]), collections.deque([1.0]), range(3), frozenset("a")],
    "hyper_parameters": AttributeDict(lr=0.1, more=types.SimpleNamespace(a=1)),
    "time": datetime.datetime(2020, 1, 2),
    "callables": [functools.partial(tiny, 3), torch.optim.SGD, slice(3)],
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", BESIDE)
def test_what_is_saved_beside_the_weights_is_skipped(tmp_path, name, zipped):
    state, allowed = tiny(4).state_dict(), set(torch.serialization.get_safe_globals())
    torch.save({name: BESIDE[name], "model": state}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert same_weights(loaded(tmp_path / "a.pt", tiny(4)), state)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_nothing_that_a_file_names_is_called(tmp_path):
    state, mark = tiny(4).state_dict(), tmp_path / "ran"
    calls = [Call(open, (str(mark), "w")), Call(subprocess.call, (["touch", str(mark)],)), nn.CrossEntropyLoss()]
    torch.save({"state_dict": state, "calls": calls}, tmp_path / "a.pt")
    assert same_weights(loaded(tmp_path / "a.pt", tiny(4)), state) and not mark.exists()
    for content in (tiny(4), {"state_dict": state, "method": Call(Path.touch, (mark,))}):
        torch.save(content, tmp_path / "refused.pt")
        with pytest.raises(InputError, match="would run code"):
            read_weights(tmp_path / "refused.pt")
    assert not mark.exists()


WRAPPINGS = {
    "lightning": lambda s: {"state_dict": under("model.", s) | {"criterion.weight": torch.ones(4)}},
    "compiled": lambda s: under("net._orig_mod.", s),
    "distiller": lambda s: {"model": under("module.student.", s) | under("module.teacher.", tiny(9).state_dict())},
    "inner": lambda s: {key.replace("1.", "1.module.", 1): value for key, value in s.items()},
    "averaged": lambda s: under("module.", s) | {"n_averaged": torch.tensor(3)},
    "other key": lambda s: {"model": {"depth": 8}, "params": s, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "nested": lambda s: {"model": {"state_dict": s}},
    "twice": lambda s: under("a.", s) | under("b.", s),
}


@pytest.mark.parametrize("name", WRAPPINGS)
def test_weights_under_a_wrappers_names(tmp_path, name):
    state = tiny(4).state_dict()
    torch.save(WRAPPINGS[name](state), tmp_path / "a.ckpt")
    assert same_weights(loaded(tmp_path / "a.ckpt", tiny(4)), state)


@pytest.mark.parametrize("prefixes", [("student.", "teacher."), ("", "ema."), ("model.", "model_ema.module.")])
def test_two_readings_are_refused(prefixes):
    state = under(prefixes[0], tiny(4).state_dict()) | under(prefixes[1], tiny(4).state_dict())
    with pytest.raises(InputError, match=f'two sets of weights.*"{prefixes[1][:3]}'):
        fitted(state, tiny(4).state_dict(), "a.pt")


@pytest.mark.parametrize("prefix", ["", "model."])
def test_part_of_a_deeper_network_is_no_reading(prefix):
    deeper = under(prefix, build_model("resnet14", 4).state_dict())
    with pytest.raises(InputError, match=rf"has no layer1\.1\..*The file has {prefix}conv1.*the model has conv1"):
        fitted(deeper, build_model("resnet8", 4).state_dict(), "a.pt")


def test_tied_weights_are_saved_once(tmp_path):
    def tied():
        module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        module[1].weight = module[0].weight
        return module

    safetensors.torch.save_model(module := tied(), tmp_path / "a.safetensors")
    assert same_weights(loaded(tmp_path / "a.safetensors", tied()), module.state_dict())
    with pytest.raises(InputError, match=r"it lacks \d\.weight"):
        loaded(tmp_path / "a.safetensors", nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))


@given(st.data())
def test_a_changed_byte_is_noticed_or_changes_nothing(tmp_path, data):
    tensors = {"a": torch.arange(6.0).view(2, 3).T, "b": torch.tensor(7), "c": torch.ones(3).bfloat16()}
    write_tensors(path := tmp_path / "a.safetensors", tensors | {"d": torch.ones(0)}, {"step": 12})
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    try:
        found, notes = read_tensors(path)
    except DamagedFile:
        return
    assert same_weights(found, tensors | {"d": torch.ones(0)}) and notes == {"step": 12}


def test_a_zeroed_part_of_a_torch_file_is_noticed(tmp_path):
    torch.save({"weight": torch.ones(9999)}, path := tmp_path / "a.pt")
    content = path.read_bytes()
    path.write_bytes(content[:9000] + bytes(4096) + content[9000 + 4096 :])
    with pytest.raises(InputError, match=r"a\.pt: is damaged"):
        read_weights(path)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"weight": torch.ones(9999)}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_weights(path)[0]["weight"].all()


def test_a_layer_is_told_its_version():
    class Versioned(nn.Linear):
        _version = 3

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            seen.append(metadata.get("version"))
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    module, seen = Versioned(2, 2), []
    module.load_state_dict(fitted(dict(module.state_dict()), module.state_dict(), "a.pt"))
    assert seen == [3]


@pytest.mark.parametrize("name", ["mnasnet0_5", "shufflenet_v2_x0_5"])
def test_a_torchvision_model_trains_saves_and_loads_again(tmp_path, name):
    data = colours(train=8, test=4)
    result = train(graph_of({"a": name}, "label a"), data, tmp_path, epochs=1, batch_size=8, image_size=32, lr=1e-3)
    assert Classifier.load(tmp_path).evaluate(data)["accuracy"] == result.accuracy
    build_model(name, 4).load_state_dict(safetensors.torch.load_file(tmp_path / "weights/a.safetensors"))


@pytest.mark.parametrize(
    ("name", "size", "old_names", "kept"),
    [
        ("vit_b_32", 64, {".mlp.0.": ".mlp.linear_1.", ".mlp.3.": ".mlp.linear_2."}, "layer_11.mlp.3.weight"),
        ("densenet121", 224, {".norm1.": ".norm.1.", ".conv2.": ".conv.2."}, "block4.denselayer16.conv2.weight"),
        ("mnasnet0_5", 224, {}, "layers.14.weight"),
    ],
)
def test_published_torchvision_weights_with_their_old_names(monkeypatch, name, size, old_names, kept):
    state = torchvision.models.get_model(name).state_dict()
    published = collections.OrderedDict(
        (functools.reduce(lambda key, pair: key.replace(*pair), old_names.items(), key), value)
        for key, value in state.items()
    )
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: published.copy())
    found = blueprint_for(name, pretrained=True).build(5, (3, size, size)).state_dict()
    key = next(key for key in state if key.endswith(kept))
    assert torch.equal(found[key], state[key]) and len(list(found.values())[-1]) == 5


def test_a_timm_model_forgets_the_weights_that_it_had(monkeypatch):
    timm = pytest.importorskip("timm")
    first, second = (blueprint_for("timm/levit_128s").build(4, (3, 64, 64), seed).eval() for seed in (0, 1))
    images = torch.rand(2, 3, 64, 64)
    with torch.no_grad():
        for name, parameter in second.named_parameters():
            if name.endswith(("attention_biases", "bn.weight")):
                parameter.normal_()
        first(images)
        for own, other in zip(first.state_dict().values(), second.state_dict().values(), strict=True):
            own.copy_(other)  # as a slot does
        assert torch.equal(first(images), second(images))
    monkeypatch.setattr(timm, "__version__", "1.0.32")
    with pytest.raises(InputError, match=r"timm 1\.0\.32 is too old"):
        blueprint_for("timm/levit_128s")
