"""Which layer gives the attention map, and along which axes."""

import pytest
import timm
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from ktg_fast import InputError, build_model, train
from ktg_fast.engine.slot import node_map
from ktg_fast.models import Network, probe

from .parts import colours, graph_of, tiny


class Function(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def tapped(module, size, layer=None):
    network, x = Network(module).eval(), torch.rand(2, 3, *size)
    traits = probe(network, x, layer)
    return traits, network.eval()(x, [traits.layer]).features[traits.layer]


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def beside(x, before, after):
    return torch.cat([x.new_ones(len(x), before, x.shape[2]), x, x.new_ones(len(x), after, x.shape[2])], 1)


LAYOUTS = {
    "channels first": lambda _, x: x,
    "channels last": lambda _, x: x.permute(0, 2, 3, 1).contiguous(),
    "tokens": lambda _, x: tokens(x),
    "class token": lambda _, x: beside(tokens(x), 1, 0),
    "registers": lambda _, x: beside(beside(tokens(x), 16, 0), 1, 0),
    "class token last": lambda _, x: beside(tokens(x), 0, 1),
    "tokens last": lambda _, x: x.flatten(2),
    "sequence first": lambda _, x: beside(tokens(x), 1, 0).transpose(0, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(rows=st.integers(2, 9), columns=st.integers(1, 9), width=st.integers(2, 17), named=st.booleans())
@example(rows=4, columns=4, width=4, named=False)
@example(rows=4, columns=4, width=16, named=True)
@example(rows=8, columns=4, width=8, named=False)
@example(rows=4, columns=8, width=8, named=True)
def test_the_map_lies_as_the_picture_does_at_any_size_and_width(layout, rows, columns, width, named):
    def forward(self, x):
        features = self.arrange(self.patches(x))
        return (features.transpose(0, 1) if layout == "sequence first" else features).flatten(1)[:, :3]

    module = Function(forward, patches=nn.Conv2d(3, width, 2, 2), arrange=Function(LAYOUTS[layout]))
    network, x = Network(module), torch.rand(2, 3, 2 * rows, 2 * columns + 1)
    traits = probe(network, x, "arrange" if named else None)
    assert (traits.layer, traits.map_size) == ("arrange", (rows, columns))
    found = node_map(network(x, [traits.layer]), traits, 2.0)
    torch.testing.assert_close(found, module.patches(x).square().mean(1))


@pytest.mark.parametrize("size", [(256, 128), (128, 256), (256, 256)])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_map_as_tall_as_it_is_deep_is_not_read_as_channels_last(size, frozen):
    traits, features = tapped(build_model("resnet8", 3).requires_grad_(not frozen), size)
    assert (traits.layer, traits.map_size) == ("layer3", (size[0] // 4, size[1] // 4))
    assert torch.equal(traits.grid(features), features)


SMALL_VIT = {"embed_dim": 16, "depth": 1, "num_heads": 2}
SMALL_STAGES = {"depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32)}


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("vit_base_patch16_siglip_224", (64, 32), {"img_size": (64, 32), **SMALL_VIT}),
        ("vit_small_patch14_reg4_dinov2", (28, 70), {"img_size": (28, 70), **SMALL_VIT}),
        ("edgenext_xx_small", (128, 64), SMALL_STAGES),
        ("mambaout_femto", (64, 128), SMALL_STAGES),
        ("tnt_s_patch16_224", (64, 32), {"img_size": (64, 32), "depth": 1}),
        ("mobilevit_xxs", (64, 64), {}),
    ],
)
def test_timm_models_give_the_map_that_timm_states(name, size, options):
    module = timm.create_model(name, num_classes=3, **options).eval()
    network, x = Network(module), torch.rand(2, 3, *size)
    traits = probe(network, x)
    features = network.eval()(x, [traits.layer]).features[traits.layer]
    assert torch.equal(features, module.forward_features(x))
    assert traits.map_size == module.forward_intermediates(x, indices=1, intermediates_only=True)[0].shape[2:]
    assert traits.grid.start == getattr(module, "num_prefix_tokens", 0)


def test_attention_pooling_is_not_tapped_inside_a_custom_model():
    backbone = timm.create_model("vit_base_patch16_siglip_224", num_classes=0, img_size=64, **SMALL_VIT)
    traits, _ = tapped(nn.Sequential(backbone, nn.Linear(16, 3)), (64, 64))
    assert (traits.layer, traits.map_size) == ("0.norm", (4, 4))


@pytest.mark.parametrize("layer", ["blocks.0.attn.attn_drop", "blocks.0.attn.q_norm", "head"])
def test_a_named_layer_with_no_place_in_the_picture_gives_features_and_no_map(layer):
    module = timm.create_model("vit_base_patch16_siglip_224", num_classes=3, img_size=64, **SMALL_VIT)
    module.blocks[0].attn.fused_attn = False
    traits, features = tapped(module, (64, 64), layer)
    assert (traits.layer, traits.map_size) == (layer, None) and len(features) == 2


def test_patches_cut_without_a_convolution_follow_the_pictures_aspect():
    cut = Function(lambda _, x: x.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2))
    pool = Function(lambda _, x: x.mean(1))
    traits, _ = tapped(nn.Sequential(cut, nn.Linear(48, 64), nn.GELU(), pool, nn.Linear(64, 3)), (32, 8))
    assert (traits.layer, traits.map_size) == ("2", (8, 2))


def test_a_cropped_or_padded_map_is_a_map():
    crop = Function(lambda _, x: x[:, :, 3:, :-1])
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ZeroPad2d((0, 5, 0, 0)), crop, nn.Flatten())
    assert [tapped(module, (12, 8), layer)[0].map_size for layer in ("1", None)] == [(10, 11), (7, 10)]


@pytest.mark.parametrize(
    ("name", "options", "layer"), [("edgenext_xx_small", SMALL_STAGES, "stages.2"), ("mobilevit_xxs", {}, "stages.3")]
)
def test_a_last_stage_of_one_position_leaves_the_stage_before_it(name, options, layer):
    traits, _ = tapped(timm.create_model(name, num_classes=3, **options), (32, 32))
    assert (traits.layer, traits.map_size) == (layer, (2, 2))


def test_a_side_branch_and_a_gate_are_not_tapped():
    def forward(self, x):
        x = self.body(x)
        self.decoder(x)
        return (x * self.gate(x)).mean((2, 3))

    module = Function(forward, body=nn.Conv2d(3, 4, 3), decoder=nn.Conv2d(4, 3, 1), gate=nn.Conv2d(4, 1, 1))
    assert tapped(module, (8, 8))[0].layer == "body"


@pytest.mark.parametrize("layer", ["norm", None])
def test_tokens_that_are_dropped_in_training_are_no_grid(layer):
    module = timm.create_model("test_vit", num_classes=3, img_size=64, patch_drop_rate=0.4, **SMALL_VIT)
    assert tapped(module, (64, 64), layer)[0].map_size is None


def test_tokens_in_the_order_of_their_windows_are_no_grid():
    module = timm.create_model("hiera_tiny_224", num_classes=3, img_size=(64, 64), embed_dim=8, stages=(1, 1, 1, 1))
    assert [tapped(module, (64, 64), layer)[0].map_size for layer in ("blocks.2", None)] == [None, (2, 2)]


def test_a_model_with_no_map_trains_and_only_an_attention_edge_asks_for_a_layer(tmp_path):
    def rows(num_classes):
        """Nine tokens, which are not three by three patches."""
        split = Function(lambda _, x: x.flatten(1)[:, :36].unflatten(1, (9, 4)))
        return nn.Sequential(split, nn.Flatten(), nn.Linear(36, num_classes))

    traits, features = tapped(rows(3), (8, 8))
    assert traits.map_size is None and features.shape == (2, 9, 4)  # for custom losses
    data, options = colours(train=8, test=4), {"models": {"a": rows, "b": tiny}, "epochs": 1, "batch_size": 4}
    assert train(graph_of("a b", "label a", "label b", "b a"), data, tmp_path / "plain", **options).epochs == 1
    with pytest.raises(InputError, match="name a `layer`"):
        train(graph_of("a b", "label a", "label b", ("b a", {"attention": "closer"})), data, tmp_path / "no", **options)
