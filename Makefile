# `make demo` and `make test` set everything up first. `make build` only rebuilds what changed.

VENV ?= .venv
PYTHON ?= python3
JOBS ?= $(shell nproc)
OPTIMIZATION ?= -O2
BIN := $(abspath $(VENV))/bin
BUILD := build/cmake
CPP_FILES = $(shell find csrc test/cpp examples -name '*.cpp' -o -name '*.h' -o -name '*.cuh')

.PHONY: demo test setup setup-dev build build-tests test-cpp test-python lint tidy format clean

demo: setup
	$(BIN)/python -m torch_fuser demo

test: setup-dev
	$(MAKE) test-cpp test-python

setup: $(VENV)/.installed
	$(MAKE) build

setup-dev: $(VENV)/.installed-dev
	$(MAKE) build-tests

# A PyTorch that the user already has is reused; otherwise the environment gets its own.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	@$(PYTHON) -c 'import torch; assert torch.__version__ >= "2.11"; print(torch.__path__[0] + "/..")' \
	  > $$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/torch.pth 2> /dev/null || true

# Commands must land in $(BIN), even if they came along with the user's PyTorch.
INSTALL_TOOLS = $(BIN)/python -m pip install --ignore-installed

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -c 'import torch' 2> /dev/null || $(BIN)/python -m pip install 'torch==2.11.*'
	$(BIN)/python -m pip install torch 'setuptools>=70.1' numpy  # torch limits setuptools
	$(INSTALL_TOOLS) 'cmake>=3.25' ninja
	$(MAKE) build
	MAX_JOBS=$(JOBS) $(BIN)/python -m pip install --no-build-isolation --editable .
	touch $@

# Naming the installed PyTorch makes pip choose the torchvision that goes with it.
$(VENV)/.installed-dev: $(VENV)/.installed .ci/linters.txt
	$(INSTALL_TOOLS) -r .ci/linters.txt
	$(BIN)/python -m pip install --no-build-isolation --editable '.[dev]' torchvision \
	  "torch==$$($(BIN)/python -c 'from importlib.metadata import version; print(version("torch"))')"
	cmake/install_googletest.sh
	touch $@

CONFIGURE = $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
  -DPython_EXECUTABLE=$(BIN)/python -DFUSER_PACKAGE_DIR=$(CURDIR)/torch_fuser \
  -DFUSER_OPTIMIZATION=$(OPTIMIZATION)

build:
	@$(CONFIGURE) -B $(BUILD) -DFUSER_BUILD_TESTS=OFF
	@$(BIN)/ninja -C $(BUILD) -j $(JOBS) $(TARGET)

build-tests:
	@$(CONFIGURE) -B $(BUILD) -DFUSER_BUILD_TESTS=ON
	@$(BIN)/ninja -C $(BUILD) -j $(JOBS) $(TARGET)

test-cpp:
	TORCH_FUSER_STRICT=1 $(BUILD)/fuser_tests --gtest_brief=1

test-python:
	$(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 8

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror $(CPP_FILES)
	$(BIN)/mypy

# clang-tidy cannot read GCC's precompiled headers, so it gets a configuration of its own.
TIDY_FILES ?= $(shell find csrc test/cpp -name '*.cpp')
tidy:
	@$(CONFIGURE) -B build/tidy -DFUSER_BUILD_TESTS=ON -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	echo $(TIDY_FILES) | xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy -p build/tidy --quiet

format:
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

clean:
	rm -rf build dist torch_fuser/*.so
