"""Small models, data and graphs that the tests share."""

import itertools
import os
import shlex
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from typer.testing import CliRunner

from ktg_fast import Data, Graph, Outputs, open_data
from ktg_fast.cli import app
from ktg_fast.data.dataset import HOLDOUT, image_key

ROOT = Path(__file__).parents[1]
TINY, DROPPING, LINEAR = "tests.parts:tiny", "tests.parts:dropping", "tests.parts:linear"
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30)}


def tiny(num_classes, in_channels=3, dropout=0.0, stride=1):
    return nn.Sequential(
        nn.Conv2d(in_channels, 6, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(6, num_classes),
    )


def dropping(num_classes, in_channels=3):
    return tiny(num_classes, in_channels, dropout=0.3)


def strided(num_classes, in_channels=3):
    return tiny(num_classes, in_channels, stride=2)


def linear(num_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))


class Branched(nn.Module):
    """With an auxiliary head and a map of its own."""

    def __init__(self, num_classes, in_channels=3):
        super().__init__()
        self.conv, self.head, self.aux = (
            nn.Conv2d(in_channels, 4, 3, padding=1),
            nn.Linear(4, num_classes),
            nn.Linear(4, num_classes),
        )

    def forward(self, x):
        x = self.conv(x)
        return Outputs(self.head(x.relu().mean((2, 3))), self.aux(x.mean((2, 3))), x[:, 0].sigmoid())


def colour_arrays(train=96, test=32, side=8, classes=4, seed=0):
    """Each class is a noisy colour of its own, so a small model learns it at once."""
    random = np.random.default_rng(seed)
    y = np.arange(train + test) % classes
    colours = np.random.default_rng(1).integers(40, 216, (classes, 3))
    x = (colours[y][:, None, None] + random.normal(0, 40, (len(y), side, side, 3))).clip(0, 255).astype(np.uint8)
    return {"x_train": x[:train], "y_train": y[:train], "x_test": x[train:], "y_test": y[train:]}


def colours(**options):
    return Data.from_arrays(**colour_arrays(**options))


def colours_file(folder, **options):
    np.savez(folder / "colours.npz", **colour_arrays(**options))
    return folder / "colours.npz"


def graph_of(nodes, *edges, **more):
    """`nodes` maps names to models or node documents. An edge is "a b" or ("a b", {options})."""
    documents = []
    for edge in edges:
        ends, options = (edge, {}) if isinstance(edge, str) else edge
        documents.append(dict(zip(("from", "to"), ends.split(), strict=True)) | options)
    nodes = nodes if isinstance(nodes, dict) else dict.fromkeys(nodes.split())
    nodes = {name: {"model": node} if isinstance(node, str) else node for name, node in nodes.items()}
    return Graph.from_dict({"nodes": nodes, "edges": documents, **more})


def relative_error(found, expected):
    found, expected = (torch.as_tensor(values).detach().double().cpu() for values in (found, expected))
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm().clamp_min(1e-30))


def weights_of(folder):
    return {
        f"{path.stem}/{key}": value
        for path in sorted(Path(folder, "weights").iterdir())
        for key, value in load_file(path).items()
    }


def same_weights(a, b):
    return a.keys() == b.keys() and len(a) > 0 and all(torch.equal(a[key], b[key]) for key in a)


def _words(parts):
    return [word for part in parts for word in (shlex.split(part) if isinstance(part, str) else [str(part)])]


def cli(*parts, code=0):
    """Run the command line in this process. Strings are split like a shell's; paths stay whole."""
    result = CliRunner().invoke(app, _words(parts), catch_exceptions=False, env={"COLUMNS": "200"})
    assert result.exit_code == code, result.output
    return result.output


def start_cli(*parts, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, "-m", "ktg_fast", *_words(parts)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def picture(path, colour="red", size=(20, 16), held_out=False):
    """One colour, with a speckle of its own that puts it on the chosen side of a holdout."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.full((size[1], size[0], 3), COLOURS[colour], np.uint8)
    for attempt in itertools.count():
        random = np.random.default_rng([zlib.crc32(str(path.parts[-3:]).encode(errors="replace")), attempt])
        pixels[-4:, -4:] = np.clip(COLOURS[colour] + random.integers(-40, 40, (4, 4, 1)), 0, 255)
        Image.fromarray(pixels).save(path)
        with Image.open(path) as saved:
            if (image_key(np.asarray(saved.convert("RGB"))) < HOLDOUT * 2**64) == held_out:
                return path


def class_folders(root, count=6, size=(20, 16)):
    """Every fifth picture of a class falls in the holdout."""
    return [picture(root / c / f"{k}.jpg", c, size, held_out=k % 5 == 4) for c in COLOURS for k in range(count)]


def splits(source, size=None):
    data = open_data(source)
    return data.train_and_test(size or data.size)
