# Every target sets up what it needs in .venv. PYTHON=… names an environment that already has the packages.
VENV := .venv
ifdef PYTHON
RUNTIME :=
TOOLS :=
else
PYTHON := $(VENV)/bin/python
RUNTIME := $(VENV)/.runtime
TOOLS := $(VENV)/.tools
endif

.PHONY: demo test test-all lint bench counts wheels gpu-check

$(VENV)/bin/python:
	python3 -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml setup.py | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet --editable .
	touch $@

$(VENV)/.tools: pyproject.toml setup.py | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.runtime

demo: $(RUNTIME)
	$(PYTHON) -m ktg_fast search --data digits --target resnet8 --models resnet8,resnet14 --trials 48 --epochs 12 \
		--first-rung 2 --validation 0.25 --out runs/demo
	$(PYTHON) -m ktg_fast train runs/demo/best.yaml --data digits --epochs 12 --out runs/demo-winner
	$(PYTHON) -m ktg_fast report runs/demo

test: $(TOOLS)
	$(PYTHON) -m pytest -m "not slow"

test-all: $(TOOLS)
	$(PYTHON) -m pytest

lint: $(TOOLS)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(PYTHON))lint-imports --no-logo

bench: $(TOOLS)
	$(PYTHON) -m pytest benchmarks --results benchmarks/results
	$(PYTHON) -m benchmarks.page

counts: $(TOOLS)
	$(PYTHON) -m tests.cuda_stand_in $(PYTHON) -m benchmarks.counts
	$(PYTHON) -m benchmarks.page

# For a GPU machine with no network. FOR is its Python, and HAS the packages that it has already.
FOR ?= 3.12
WHEELS ?= wheels
wheels:
	python3 -m benchmarks.wheels $(FOR) $(HAS)

# With wheels, it uses the machine's own Python.
OFFLINE := $(wildcard $(WHEELS)/*.whl)
gpu-check: $(if $(OFFLINE),,$(TOOLS))
	$(if $(and $(OFFLINE),$(TOOLS)),python3,$(PYTHON)) -m benchmarks.gpu_check $(PARTS)
