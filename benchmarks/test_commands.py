"""Whole commands, from the shell's point of view."""

import itertools
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torchvision
from PIL import Image

import ktg_fast
from ktg_fast.bench.timing import seconds
from ktg_fast.training.checkpoint import Checkpoint

FIRST_STEP = """
import os, sys, ktg_fast
def leave(event):
    if isinstance(event, ktg_fast.Step) and event.step % 1000 > int(sys.argv[2]):
        os._exit(0)
ktg_fast.train(ktg_fast.preset("mutual", nodes=3), "digits", sys.argv[1], callbacks=[leave])
"""


def command(line):
    return lambda: subprocess.run(
        [sys.executable, "-m", "ktg_fast", *shlex.split(line)], check=True, capture_output=True
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """400 JPEGs of 500×375, the size of the fine-grained data sets' pictures."""
    root = tmp_path_factory.mktemp("photos")
    for number in range(400):
        (root / str(number % 4)).mkdir(exist_ok=True)
        blobs = np.random.default_rng(number).integers(0, 256, (48, 64, 3), np.uint8)
        Image.fromarray(blobs).resize((500, 375)).save(root / str(number % 4) / f"{number}.jpg", quality=90)
    return root


def test_loading(contest, photos):
    def read():
        return ktg_fast.open_data(photos).read_train((256, 256))

    def cold():
        shutil.rmtree(os.environ["KTG_FAST_CACHE"], ignore_errors=True)
        read()

    resize = torchvision.transforms.Compose(
        [torchvision.transforms.Resize(256), torchvision.transforms.CenterCrop(256)]
    )
    contest(
        {
            "from the cache": read,
            "first time": cold,
            "ImageFolder, each epoch": lambda: list(torchvision.datasets.ImageFolder(photos, resize)),
        },
        rounds=3,
    )


def test_commands(contest, photos, tmp_path):
    run, numbers = tmp_path / "run", itertools.count()
    ktg_fast.train(ktg_fast.preset("independent", ["resnet32"]), photos, run, epochs=1)

    def stop(event):
        if event == ktg_fast.Step("train", 30, 4400):
            os.kill(os.getpid(), 2)

    with pytest.raises(ktg_fast.Interrupted):
        ktg_fast.train(ktg_fast.preset("mutual", nodes=3), "digits", tmp_path / "stopped", callbacks=[stop])

    def until_step(folder, step):
        # The sixth step is enqueued only once the first has finished.
        subprocess.run([sys.executable, "-c", FIRST_STEP, folder, str(step + 5)], check=True)

    lines = {
        "--help": "--help",
        "status": f"status {run}",
        "report": f"report {run}",
        "export, safetensors": f"export {run}",
        "export, ONNX": f"export {run} --out {run}/model.onnx",
        "predict, 400 photographs": f"predict {run} {photos}",
    }
    contenders = {name: command(line) for name, line in lines.items()}
    contenders["train, to the first step"] = lambda: until_step(tmp_path / str(next(numbers)), 0)
    contenders["resume, to the first step"] = lambda: until_step(tmp_path / "stopped", 30)
    contest(contenders, rounds=2)


def test_saving(keep, tmp_path, monkeypatch):
    """The share of a run that its checkpoints take, from gathering the state to the last rename."""

    costs, write = [], Checkpoint.write
    monkeypatch.setattr(Checkpoint, "write", lambda self, *args: (write(self, *args), costs.append(self._cost)))
    total = seconds(lambda: ktg_fast.train(ktg_fast.preset("mutual", nodes=3), "digits", tmp_path / "run", epochs=25))
    keep(saves=len(costs), share=sum(costs) / total)
