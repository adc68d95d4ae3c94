# Every target sets up .venv by itself. It needs Python 3.11 or newer, and nothing else.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# The release that CI tests on the CPU. With a GPU, the newest, which knows the newest devices.
TORCH ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo torch || echo torch==2.13.0)
OLDEST = $(shell sed -n '/^triton = /{s/.*\[//;s/[]",]//g;s/>=/==/g;p;}' pyproject.toml)
# Each lies outside the venv's path: once it can be imported, libtpu asks the network where it is.
TOOLS := $(abspath $(VENV))/tools
LIBTPU := libtpu==0.0.42.*
TPU_INFERENCE := tpu-inference==0.32.0
ATTN_GYM := attn-gym==0.0.17
export ATTNC_LIBTPU ?= $(TOOLS)/libtpu
export ATTNC_TPU_INFERENCE ?= $(TOOLS)/tpu-inference
export ATTNC_ATTN_GYM ?= $(TOOLS)/attn-gym
export ATTNC_VLLM ?= $(TOOLS)/vllm
export ATTNC_SGLANG ?= $(TOOLS)/sglang
export ATTNC_NVRTC_12 ?= $(TOOLS)/nvrtc
# The releases in torch's builds for CUDA 12.
NVRTC_12 := $(TOOLS)/nvrtc/12.6/.ready $(TOOLS)/nvrtc/12.8/.ready
# Intel's compilers go inside the venv, where attnc looks for them if PATH has none.
ONEAPI := dpcpp_linux-64=2025.3.2 intel-opencl-rt
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))

WORKERS ?= auto
PYTEST = pytest -n $(WORKERS) --maxprocesses 8 --dist worksteal
SAMPLE := not timing and not exhaustive
# Collecting every file would take longer than these tests do.
TIMED = $(shell grep -rl --include='test_*.py' mark.timing tests)
# Tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# `make test TARGET=cuda` runs one target's tests, and installs only what those need.
TARGET :=
ONLY := $(if $(TARGET), and $(TARGET))
NEEDS_cuda := nvrtc-12
NEEDS_pallas := $(TOOLS)/tpu-inference/.ready libtpu-if-served
NEEDS_sycl := oneapi
ENGINES := $(TOOLS)/vllm/.ready $(TOOLS)/sglang/.ready
NEEDS_ := $(NEEDS_cuda) $(NEEDS_pallas) $(NEEDS_sycl) $(ENGINES) $(TOOLS)/attn-gym/.ready
$(if $(filter-out cuda triton pallas sycl,$(TARGET)),$(error TARGET is cuda, triton, pallas or sycl))
DEMO ?= gpt_oss_local
SHOWCASE := gpt_oss_local llama3 llama4_chunk deepseek_v3_mla deepseek_v32_sparse

.PHONY: demo check test test-all test-oldest lint format generated setup tools
.PHONY: libtpu libtpu-if-served nvrtc-12 oneapi ocloc intel-gpus

demo: $(READY)
	$(BIN)/attnc gen $(DEMO) -o build/demo
	$(BIN)/attnc verify $(DEMO)

# The fast loop: what needs no toolchain.
check: lint
	$(BIN)/$(PYTEST) $(addprefix tests/,api codegen compat contract dsl tune packaging/test_imports.py) \
		-m "$(SAMPLE) and not (cuda or triton or pallas or sycl or gpu or network or lengthy)"

# Tests that measure time run afterwards, with the machine to themselves.
test: tools
	$(BIN)/$(PYTEST) -m "$(SAMPLE)$(ONLY)"
	$(BIN)/pytest -m "timing$(ONLY)" $(TIMED)

# Adds the cases that are marked as slow, each of which takes seconds to compile.
test-all: test
	$(BIN)/$(PYTEST) -m "exhaustive$(ONLY)"

# A sample, in a venv of its own with the oldest torch and Triton that pyproject.toml allows.
test-oldest:
	$(MAKE) setup VENV=$(VENV)/oldest TORCH="$(OLDEST)"
	$(VENV)/oldest/bin/$(PYTEST) -m "$(SAMPLE) and not (cuda or pallas or sycl)" \
		tests/contract tests/targets tests/api/test_api_torch_ops.py

# Fails if a SYCL kernel spills, or if XMX attention has no dpas.
intel-gpus: oneapi ocloc
	$(BIN)/attnc verify $(SHOWCASE) --target sycl --arch pvc --arch bmg

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p attnc
	$(BIN)/mypy examples benchmarks/*.py
	$(BIN)/mypy benchmarks/tpu_bundles
	$(BIN)/mypy benchmarks/masks

format: $(READY)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

generated: $(READY)
	rm -rf generated
	$(BIN)/attnc gen $(SHOWCASE) -o generated

setup: $(READY)

tools: $(READY) $(NEEDS_$(TARGET))

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"attnc needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(READY): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile $(TORCH:%='%')
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@

libtpu: $(TOOLS)/libtpu/.ready

# libtpu is built for x86-64 Linux alone, and not every package index serves it. The other tests
# run without it, and pytest's summary counts those that could not.
libtpu-if-served: $(READY)
	@$(MAKE) --no-print-directory libtpu || echo "No libtpu: nothing will be compiled for a TPU."

nvrtc-12: $(if $(filter Linux,$(shell uname -s)),$(NVRTC_12))

$(TOOLS)/libtpu/.ready: PACKAGES = '$(LIBTPU)'
$(TOOLS)/tpu-inference/.ready: PACKAGES = '$(TPU_INFERENCE)'
$(TOOLS)/attn-gym/.ready: PACKAGES = '$(ATTN_GYM)'
$(NVRTC_12): PACKAGES = 'nvidia-cuda-nvrtc-cu12==$(notdir $(@D)).*' cuda-bindings==12.9.4
$(patsubst %,$(TOOLS)/%/.ready,libtpu tpu-inference attn-gym) $(NVRTC_12): Makefile | $(READY)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) $(PACKAGES)
	touch $@

# With its dependencies, each would bring its own torch and gigabytes of CUDA libraries.
$(ENGINES): $(TOOLS)/%/.ready: tests/engines/%-requirements.txt | $(READY)
	rm -rf $(@D) && mkdir -p $(@D)
	[ "$$(uname -sm)" != "Linux x86_64" ] || $(BIN)/python -m pip install --quiet --no-deps \
		--no-compile --only-binary :all: --target $(@D) --requirement $<
	touch $@

oneapi: $(READY)
	@if [ -n "$$ATTNC_ONEAPI" ] || command -v icpx >/dev/null || [ -e $(VENV)/oneapi/.ready ]; then :; \
	elif [ -n "$(CONDA)" ] && [ "$$(uname -sm)" = "Linux x86_64" ]; then \
		echo "Installing Intel's SYCL compiler (3.4 GB) into $(VENV)/oneapi"; \
		rm -rf $(VENV)/oneapi && $(CONDA) create --yes --quiet --prefix $(abspath $(VENV))/oneapi \
			--override-channels --channel conda-forge $(ONEAPI) && touch $(VENV)/oneapi/.ready; \
	else echo "Skipping the SYCL tests: on x86-64 Linux, put oneAPI's icpx on PATH or install micromamba."; fi

ocloc: $(READY)
	@[ -n "$$ATTNC_OCLOC" ] || command -v ocloc >/dev/null || [ -e $(VENV)/ocloc/bin/ocloc ] || \
		.ci/install_ocloc $(VENV)/ocloc
