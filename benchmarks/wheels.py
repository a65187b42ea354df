"""Wheels for a GPU machine with no network: `python -m benchmarks.wheels VERSION [PACKAGE ...]`.

VERSION is that machine's Python, and the packages are those that it already has. This file needs only the standard
library and pip.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = Path(os.environ.get("WHEELS") or ROOT / "wheels")
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return project["dependencies"] + project["optional-dependencies"]["gpu-check"]


def name_of(text):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", text)[0]).lower()


def download(python, present):
    present = set(map(name_of, present))
    wanted = [requirement for requirement in requirements() if name_of(requirement) not in present]
    options = ["--only-binary=:all:", "--python-version", python, "--dest", FOLDER]
    subprocess.run([*PIP, "download", *options, *wanted], check=True)
    for wheel in FOLDER.glob("*.whl"):
        if name_of(wheel.name.partition("-")[0]) in present:
            wheel.unlink()
    print(f"{FOLDER}: {sum(wheel.stat().st_size for wheel in FOLDER.glob('*.whl')) >> 20} MiB")


def install():
    """Put what this Python lacks into a folder for PYTHONPATH. Its own packages are left as they are."""
    offline = [*PIP, "install", "--no-index", "--break-system-packages"]
    plan = subprocess.run(
        [*offline, "--find-links", FOLDER, "--dry-run", "--report", "-", *requirements()], stdout=subprocess.PIPE
    )
    if plan.returncode:
        sys.exit(f"{FOLDER} lacks a package; run `make wheels` for Python {sys.version_info[0]}.{sys.version_info[1]}")
    missing = sorted(item["download_info"]["url"] for item in json.loads(plan.stdout)["install"])
    site = FOLDER / "site"
    if not (site / "wheels.json").exists() or json.loads((site / "wheels.json").read_text()) != missing:
        shutil.rmtree(site, ignore_errors=True)
        site.mkdir()
        if missing:
            subprocess.run([*offline, "--no-deps", "--target", site, *missing], check=True)
        (site / "wheels.json").write_text(json.dumps(missing))
    return site.resolve()


if __name__ == "__main__":
    download(sys.argv[1], sys.argv[2:])
