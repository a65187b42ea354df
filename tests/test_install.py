"""The package as it installs, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from .parts import ROOT

SCRIPT = """
import ktg_fast, ktg_fast.kernels.graph_loss, sys
ktg_fast.search(out="search", target="resnet8", models=["resnet8"], nodes=2, trials=2, epochs=1, reruns=0)
ktg_fast.train("search/best.yaml", out="run", epochs=1)
print(ktg_fast.report("run").exists(), ktg_fast.kernels.graph_loss.__file__, "kernels" in sys.modules)
"""


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_searches_and_trains(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True, capture_output=True
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    assert [path.name for path in site.iterdir() if not path.name.endswith("dist-info")] == ["ktg_fast"]
    assert (site / "ktg_fast/py.typed").exists()
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["True", str(site / "ktg_fast/kernels/graph_loss.py"), "False"], done.stderr
