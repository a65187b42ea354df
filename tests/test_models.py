"""Model families, feature taps and weight files."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn

from ktg_fast import Classifier, InputError, attention_map, build_model, preset, train
from ktg_fast.models import Network, blueprint_for, probe
from ktg_fast.models.feature_maps import Grid
from ktg_fast.models.folding import Folding
from ktg_fast.models.weights import read_tensors

from .parts import ROOT, TINY, cli, colours, colours_file, graph_of, relative_error, same_weights, tiny

QUICK = {"epochs": 1, "batch_size": 16, "allow_code": True}


@pytest.mark.parametrize(("name", "count"), [("resnet32", 470_004), ("ResNet-110", 1_733_812), ("WRN-28-2", 1_479_220)])
def test_parameter_counts_are_the_papers(name, count):
    assert sum(p.numel() for p in build_model(name, 100).parameters()) == count


@pytest.mark.parametrize(
    ("name", "side", "layer", "map_side", "aux"),
    [
        ("resnet20", 32, "layer3", 8, False),
        ("wrn10_2", 32, "final", 8, False),
        ("abn_resnet20", 32, None, 16, True),
        ("abn_resnet18", 224, None, 14, True),
        ("resnet18", 224, "layer4", 7, False),
        ("densenet121", 64, "features", 2, False),
        ("googlenet", 64, "inception5b", 2, True),
        ("vit_b_32", 96, "encoder", 3, False),
        ("timm/mobilenetv3_small_050", 96, "blocks", 3, False),
    ],
)
def test_every_family_gives_logits_and_a_map(name, side, layer, map_side, aux):
    network = Network(build_model(name, 7, image_size=side))
    before = {key: value.clone() for key, value in network.state_dict().items()}
    traits = probe(network, torch.rand(2, 3, side, side))
    assert (traits.classes, traits.map_size, traits.aux, traits.obstacle) == (7, (map_side, map_side), aux, None)
    assert traits.returns_map if layer is None else traits.layer == layer
    assert same_weights(network.state_dict(), before)


@pytest.mark.parametrize(
    "model",
    [
        "wrn10_1,abn_resnet8",
        "resnet18",
        *(
            pytest.param(model, marks=pytest.mark.slow)
            for model in ("abn_resnet18", "densenet121", "vgg11", "googlenet", "alexnet", "vit_b_32", "timm/test_vit")
        ),
    ],
)
def test_every_family_trains_from_the_command_line(model, tmp_path):
    data = colours_file(tmp_path, train=8, test=4)
    graph = graph_of(
        {"a": model.split(",")[0], "b": model.split(",")[1] if "," in model else "resnet8"},
        "label a",
        "label b",
        ("b a", {"attention": "closer"}),
    )
    graph.save(tmp_path / "graph.yaml")
    size = "--image-size 96" if model == "alexnet" else "--image-size 64"
    cli("train", tmp_path / "graph.yaml", "--data", data, "--out", tmp_path / "run", "--epochs 1 --batch-size 4", size)
    assert Classifier.load(tmp_path / "run", device="cpu").evaluate()["images"] == 4


def test_a_tap_before_an_in_place_operator_sees_the_true_values():
    module, x = tiny(3), torch.randn(4, 3, 5, 5)
    expected = module[1](module[0](x))
    features = Network(module)(x, ["1"]).features["1"]
    assert expected.min() < 0 and torch.equal(features, expected)
    found, wanted = (torch.autograd.grad(attention_map(f, 3).sum(), module[0].weight)[0] for f in (features, expected))
    assert relative_error(found, wanted) < 1e-5


def test_tokens_become_a_grid_without_the_class_token():
    tokens = torch.arange(10.0)[None, :, None].expand(2, 10, 4)
    assert Grid((3, 3), (0, 2, 1), start=1)(tokens)[0, 0].tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]


@pytest.mark.parametrize(("name", "folded"), [("resnet14", 13), ("wrn10_1", 3), ("abn_resnet8", 14)])
def test_folding_batch_norm_changes_no_output(name, folded):
    torch.manual_seed(0)
    module, x = build_model(name, 5), torch.rand(4, 3, 16, 16)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    network, state = Network(module).eval(), module.state_dict()
    expected, pairs = network(x).logits, probe(network, x).foldable
    module.load_state_dict(Folding(module, pairs)(state), strict=False)
    assert len(pairs) == folded and relative_error(network(x).logits, expected) < 1e-5


def test_maps_of_65_and_64_are_pooled_and_a_large_window_is_refused_first(tmp_path):
    def shrinking(num_classes):
        return nn.Sequential(nn.Conv2d(3, 3, 2), *tiny(num_classes))

    def graph(window):
        return graph_of("a b", "label a", "label b", ("a b", {"attention": "closer"}), attention={"windows": [window]})

    options = {"models": {"a": tiny, "b": shrinking}, "epochs": 1, "batch_size": 4}
    assert train(graph(63), colours(train=8, test=4, side=65), tmp_path / "fits", **options).epochs == 1
    with pytest.raises(InputError, match="window 65 is larger than the 64×64 maps"):
        train(graph(65), colours(train=8, test=4, side=65), tmp_path / "large", **options)
    assert not (tmp_path / "large").exists()


def teaching(path):
    return graph_of({"a": TINY, "t": {"model": TINY, "weights": path, "trusted": True}}, "label a", "t a")


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_wrapped_weights_load(tmp_path, prefix, suffix):
    state, path = tiny(4).state_dict(), tmp_path / f"t{suffix}"
    wrapped = {prefix + key: value for key, value in state.items()}
    save_file(wrapped, path) if suffix == ".safetensors" else torch.save({"state_dict": wrapped, "epoch": 3}, path)
    train(teaching(path), colours(), tmp_path / "run", **QUICK)
    assert same_weights(load_file(tmp_path / "run/weights/t.safetensors"), state)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_ill_fitting_and_dangerous_weights_are_refused(tmp_path):
    save_file(tiny(9).state_dict(), tmp_path / "classes.safetensors")
    save_file(build_model("resnet8", 4).state_dict(), tmp_path / "other.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "other.safetensors").read_bytes()[:-9])
    torch.save({"0.weight": Trap(tmp_path / "sprung")}, tmp_path / "code.pt")
    for name, message in {
        "classes.safetensors": r"6.bias is \[9\], and the model's is \[4\]",
        "other.safetensors": "does not fit the model: it lacks 0.weight",
        "cut.safetensors": "not a whole safetensors file",
        "code.pt": "would run code",
        "absent.pt": "no such weights file",
    }.items():
        with pytest.raises(InputError, match=f'node "t": .*{name}: .*{message}'):
            train(teaching(tmp_path / name), colours(), tmp_path / "run", **QUICK)
    assert not (tmp_path / "sprung").exists() and not (tmp_path / "run").exists()


def test_trained_weights_load_strictly_into_the_plain_module_elsewhere(tmp_path):
    graph = graph_of({"a": "resnet18", "t": "resnet8"}, "label a", ("t a", {"attention": "closer"}))
    train(graph, colours(train=16, test=4), tmp_path, epochs=1, batch_size=8, image_size=40, normalize=True)
    script = f"""
import sys, safetensors.torch, torchvision
state = safetensors.torch.load_file({str(tmp_path)!r} + "/weights/a.safetensors")
print(torchvision.models.resnet18(num_classes=4).load_state_dict(state))
assert "ktg_fast" not in sys.modules"""
    assert (
        "All keys matched"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT).stdout
    )
    build_model("resnet8", 4).load_state_dict(load_file(tmp_path / "weights/t.safetensors"))


def test_each_node_gets_the_normalisation_that_its_weights_expect(tmp_path):
    first = train(
        graph_of({"a": TINY}, "label a"), colours(), tmp_path / "first", **QUICK | {"epochs": 4, "normalize": True}
    )
    second = train(teaching(tmp_path / "first/weights/a.safetensors"), colours(), tmp_path / "second", **QUICK)
    means = [
        read_tensors(tmp_path / f"{name}.safetensors")[1]["mean"]
        for name in ("first/weights/a", "second/weights/t", "second/weights/a")
    ]
    assert means[0] == means[1] != means[2] == [0]
    assert second.nodes["t"]["accuracy"] == first.accuracy


def test_pretrained_torchvision_weights_get_a_new_head(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    published = torchvision.models.resnet18().state_dict()
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(
        published, tmp_path / "hub/checkpoints" / torchvision.models.ResNet18_Weights.DEFAULT.url.rpartition("/")[2]
    )
    blueprint = blueprint_for("resnet18", pretrained=True)
    module = blueprint.build(5, (3, 224, 224))
    assert torch.equal(module.layer4[1].conv2.weight, published["layer4.1.conv2.weight"]) and len(module.fc.weight) == 5
    assert blueprint.normalize == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def test_a_graph_file_runs_code_only_if_allowed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "stranger.py").write_text("open('ran', 'w').close()\nfrom tests.parts import tiny as net\n")
    graph_of({"a": "stranger:net"}, "label a").save("graph.yaml")
    assert "--allow-code" in cli("train graph.yaml --epochs 1", code=1)
    cli("draw graph.yaml")
    assert not (tmp_path / "ran").exists()
    cli("train graph.yaml --epochs 1 --allow-code")
    assert (tmp_path / "ran").exists()
    assert "--allow-code" in cli("evaluate runs/graph", code=1)


class Viewing(nn.Module):
    def __init__(self, num_classes, in_channels):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(in_channels, 4, 3), nn.BatchNorm2d(4))
        self.fc = nn.Linear(4 * 36, num_classes)

    def forward(self, x):
        x = self.conv(x).relu()
        return self.fc(x.view(x.size(0), -1))


@pytest.mark.parametrize("data", [colours(), "digits"], ids=["colour", "grey"])
def test_a_model_that_needs_contiguous_tensors(tmp_path, data):
    models = {"a": Viewing, "b": tiny}
    result = train(
        graph_of("a b", "label a", "label b", "a b"),
        data,
        tmp_path,
        models=models,
        epochs=4,
        batch_size=16,
        lr=0.02,
        schedule="cosine",
    )
    assert result.accuracy > 0.6
    assert Classifier.load(tmp_path, models=models, precision="auto").evaluate(data)["accuracy"] == pytest.approx(
        result.accuracy, abs=0.01
    )


def test_nodes_never_share_one_module_unawares(tmp_path):
    net = tiny(4)
    for graph, models, message in [
        (preset("distillation", ["mine"]), {"mine": net}, "one module cannot be several nodes"),
        (preset("distillation", ["mine"]), {"mine": lambda: net}, "a new module each time"),
        (preset("born-again", ["resnet8"]), {"student": tiny}, 'but stage "generation1" trains "student"'),
    ]:
        with pytest.raises(InputError, match=message):
            train(graph, colours(), tmp_path / "run", models=models, **QUICK)
    assert not (tmp_path / "run").exists()


def test_weights_behind_a_link_and_beside_the_run(tmp_path):
    save_file(tiny(4).state_dict(), tmp_path / "0a1b2c")
    (tmp_path / "my_checkpoint.safetensors").symlink_to("0a1b2c")
    train(teaching(tmp_path / "my_checkpoint.safetensors"), colours(), tmp_path, **QUICK)
    assert same_weights(
        load_file(tmp_path / "weights/t.safetensors"), load_file(tmp_path / "my_checkpoint.safetensors")
    )


def test_a_teacher_of_other_classes_is_noticed(tmp_path, caplog):
    train(graph_of({"a": TINY}, "label a"), replace(colours(), classes=tuple("abcd")), tmp_path / "first", **QUICK)
    graph = teaching(tmp_path / "first/weights/a.safetensors")
    with pytest.raises(InputError, match='has the class "b" at another place'):
        train(graph, replace(colours(), classes=tuple("bcde")), tmp_path / "shifted", **QUICK)
    train(graph, colours(), tmp_path / "renamed", **QUICK)
    assert 'its class "a" is taken to be this data\'s "0"' in caplog.text
