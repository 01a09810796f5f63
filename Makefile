PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet --no-compile
COMPILE := -W ignore -m compileall -qq -j 0 -x '/tests?/'

.PHONY: benchmarks check demo gpu-check test test-all lint format docs peers

demo: $(VENV)/installed
	$(BIN)/python jobs/ctr.py

check: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m 'not processes and not public_data'

# With the Python at hand, since a rented machine has its own build of torch and often no network.
gpu-check: GPU_PYTHON ?= $(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON))
gpu-check: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check:
	@$(GPU_PYTHON) benchmarks/gpu_check.py

test: lint
	$(BIN)/python -m compileall -q scarabs  # for the many processes that the tests start
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m 'not slow'

test-all: test
	$(BIN)/pytest -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: $(VENV)/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/installed
	$(BIN)/python docs/generate_keys.py

# PEERS=path names a Python that already has benchmarks/peers/requirements.txt.
benchmarks: PEERS_PYTHON := $(or $(PEERS),.venv-peers/bin/python)
benchmarks: $(VENV)/installed $(if $(PEERS),,peers)
	@# Whole processes are timed, so none may have to compile what it imports.
	$(BIN)/python $(COMPILE) scarabs $(VENV)/lib || true
	$(PEERS_PYTHON) $(COMPILE) $(dir $(PEERS_PYTHON))../lib || true
	$(BIN)/python benchmarks/run.py $(DATA) --peers $(PEERS_PYTHON)

peers: .venv-peers/installed

# The trainers that benchmarks/ compares with, in an environment of their own.
.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "scarabs needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	@# pip would compile on one core. Some packages ship files that are not for this Python.
	$(BIN)/python $(COMPILE) $(VENV)/lib || true
	touch $@
