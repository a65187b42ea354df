"""The examples, and every command, program and file in the docs, run as a reader would run them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import ktg_fast

from .parts import ROOT, class_folders, cli, colours_file

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)(?: (\S+))?\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Appended to the docs' commands, where the last of a repeated option wins.
SMALLER = {
    "train": "--epochs 10 --batch-size 4",
    "distill": "--epochs 1",
    "search": "--epochs 2 --trials 3 --batch-size 8 --reruns 1",
    "compare": "--epochs 1 --seeds 2",
    "bench": "--steps 2 --rounds 1 --batch-size 8",
}


def run_python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [p for p in sorted((ROOT / "examples").glob("*.py")) if p.stem != "digits"], ids=lambda path: path.stem
)
def test_an_example_learns(path, tmp_path):
    if "lightning" in path.stem:
        pytest.importorskip("lightning")
    word, value = run_python(tmp_path, path).splitlines()[-1].split()
    assert word == "accuracy" and float(value) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem)
def test_a_page_runs(page, tmp_path, monkeypatch):
    """Blocks with a file name are saved, commands are run, and the Python blocks run as one program."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    class_folders(Path("photos"), 12, (40, 32))
    class_folders(Path("new-photos"), 1)
    Path("examples").symlink_to(ROOT / "examples")
    cli("train independent --models resnet20 --data photos --epochs 10 --out runs/earlier")
    program = []
    for language, name, text in BLOCK.findall(page.read_text()):
        if name:
            Path(name).write_text(text)
        elif language == "python":
            program.append(text)
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                words = shlex.split(line, comments=True)
                if words[:1] == ["python"]:
                    stand_in = colours_file(tmp_path, train=120, test=24, classes=12)
                    run_python(tmp_path, *(stand_in if word == "cifar100" else word for word in words[1:]))
                elif words[:1] == ["ktg-fast"]:
                    command, _, target = shlex.join(words[1:]).partition(" '>' ")
                    output = cli(command, SMALLER.get(words[1], ""))
                    Path(target or os.devnull).write_text(output)
    if program:
        Path("program.py").write_text("\n".join(program))
        run_python(tmp_path, "program.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_links_to_things_that_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_docs_name_every_public_name_and_key():
    text = "".join(page.read_text() for page in PAGES)
    forms = ktg_fast.Graph, ktg_fast.Node, ktg_fast.Edge, ktg_fast.Settings, ktg_fast.Space, ktg_fast.Strategy
    keys = [field.alias or name for form in forms for name, field in form.model_fields.items()]
    missing = [
        word for word in (*ktg_fast.__all__, *keys) if not re.search(rf"`(--)?{word.replace('_', '[-_]')}\b", text)
    ]
    assert missing == []
