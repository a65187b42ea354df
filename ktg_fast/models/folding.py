"""Fold BatchNorm into the convolution before it, for frozen nodes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


class Folding:
    """Rewrites `module` in place, and then turns any of the plain model's state dicts into one that fits it."""

    def __init__(self, module: nn.Module, pairs: Sequence[tuple[str, str]]) -> None:
        self._pairs = [(convolution, norm, module.get_submodule(norm).eps) for convolution, norm in pairs]
        for convolution_name, norm_name in pairs:
            convolution = module.get_submodule(convolution_name)
            assert isinstance(convolution, nn.Conv2d)
            convolution.bias = nn.Parameter(torch.zeros(convolution.out_channels))
            module.set_submodule(norm_name, nn.Identity())

    def __call__(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        folded = dict(state)
        for convolution, norm, eps in self._pairs:
            assert isinstance(eps, float)
            weight, bias = fuse_conv_bn_weights(
                state[f"{convolution}.weight"],
                state.get(f"{convolution}.bias"),
                state[f"{norm}.running_mean"],
                state[f"{norm}.running_var"],
                eps,
                state[f"{norm}.weight"],
                state[f"{norm}.bias"],
            )
            folded |= {f"{convolution}.weight": weight.data, f"{convolution}.bias": bias.data}
        return folded
