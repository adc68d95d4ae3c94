# Every target sets up .venv by itself. It needs Python 3.11 or newer, and nothing else.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# The release that CI tests on the CPU. With a GPU, the newest, which knows the newest devices.
TORCH ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo torch || echo torch==2.13.0)
# Each lies outside the venv's path: once it can be imported, libtpu asks the network where it is.
TOOLS := $(abspath $(VENV))/tools
LIBTPU := libtpu==0.0.42.*
TPU_INFERENCE := tpu-inference==0.32.0
export ATTNC_LIBTPU ?= $(TOOLS)/libtpu
export ATTNC_TPU_INFERENCE ?= $(TOOLS)/tpu-inference

WORKERS ?= auto
DEMO ?= gpt_oss_local
SHOWCASE := gpt_oss_local llama3 llama4_chunk deepseek_v3_mla deepseek_v32_sparse

.PHONY: demo test test-all lint format generated setup

demo: $(READY)
	$(BIN)/attnc gen $(DEMO) -o build/demo
	$(BIN)/attnc verify $(DEMO)

# Tests that measure time run afterwards, with the machine to themselves.
test: $(READY) $(TOOLS)/.ready
	$(BIN)/pytest -n $(WORKERS) --maxprocesses 8 --dist worksteal -m "not timing and not exhaustive"
	$(BIN)/pytest -m timing

# Adds the rest of the Pallas cases: every bundled variant in the interpreter, and the bundle counts.
test-all: test
	$(BIN)/pytest -n $(WORKERS) --maxprocesses 8 --dist worksteal -m exhaustive

# mypy cannot follow package-dir, so it reads a tree of links that has the installed layout.
lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python .ci/link_package.py build/typed
	MYPYPATH=build/typed $(BIN)/mypy -p attnc
	MYPYPATH=build/typed $(BIN)/mypy examples .ci/link_package.py
	MYPYPATH=build/typed $(BIN)/mypy benchmarks/tpu_bundles

format: $(READY)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

generated: $(READY)
	rm -rf generated
	$(BIN)/attnc gen $(SHOWCASE) -o generated

setup: $(READY)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"attnc needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(READY): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# libtpu is built for x86-64 Linux alone. Elsewhere, the tests that need it are skipped.
$(TOOLS)/.ready: Makefile | $(READY)
	rm -rf $(TOOLS)
	$(BIN)/python -m pip install --quiet --no-deps --target $(TOOLS)/tpu-inference '$(TPU_INFERENCE)'
	[ "$$(uname -sm)" != "Linux x86_64" ] || \
		$(BIN)/python -m pip install --quiet --no-deps --target $(TOOLS)/libtpu '$(LIBTPU)'
	touch $@
