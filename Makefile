# Every target but gpu-check sets up what it needs, under .venv and build.

PYTHON ?= python3
VENV := .venv
BUILD := build/dev
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Explicit paths, since make finds a simple command on the PATH that it was started with.
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check

CXX_FILES := $(shell find include src adapters tests bench examples -name '*.cc' -o -name '*.h' \
  -o -name '*.cu' -o -name '*.cuh')
CORE_FILES := $(filter include/% src/% adapters/%,$(CXX_FILES))
BUILD_FILES := pyproject.toml CMakeLists.txt $(wildcard cmake/*.cmake adapters/*/CMakeLists.txt)

.PHONY: demo test test-large test-loaders test-makers gpu-check lint format docs bench bench-quality bench-memory \
  bench-products bench-cluster clean
.NOTPARALLEL:

demo: $(VENV)/.lowcast
	$(BIN)/lowcast demo

test: $(BUILD)/.developer
	$(BIN)/cmake --build $(BUILD) --target lowcast_tests lowcast_cuda_compile lowcast_cuda_host_tests \
	  lowcast_stand_in
	$(call run_tests,$(BUILD)/tests/cpp/lowcast_tests)
	$(call run_tests,LOWCAST_TUNING=generic $(BUILD)/tests/cpp/lowcast_tests)
	$(BUILD)/tests/cuda/lowcast_cuda_host_tests
	$(BIN)/pytest -q

test-large: $(VENV)/.group-test $(VENV)/.lowcast
	$(BIN)/pytest -m large

# ARGS=--update writes what it finds into the table; model types in ARGS limit it to those.
include tests/loaders/environments.mk
test-loaders: $(VENV)/.group-test $(VENV)/.lowcast $(VLLM)/.ready $(VLLM_ASCEND)/.ready
	$(BIN)/python tests/loaders/run.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python tests/loaders/own_loader.py)
	$(BIN)/pytest -q -m vllm tests/loaders

build/makers/.ready: tests/makers/requirements.txt $(VENV)/.group-test
	rm -rf $(@D)
	$(BIN)/python -m pip $(INSTALL_PINNED) $< --no-build-isolation --target $(@D)
	@touch $@

test-makers: $(VENV)/.lowcast build/makers/.ready
	PYTHONPATH=build/makers $(BIN)/pytest -q tests/makers

# It sets nothing up, so that it works with no network: PYTHON must have torch and nanobind.
gpu-check:
	$(PYTHON) tests/python/gpu/gpu_check.py $(ARGS)

include bench/environment.mk
bench: $(BUILD)/.developer $(if $(ARGS),,$(PEER)/.ready bench-products)
	$(BIN)/cmake --build $(BUILD) --target lowcast_limits
	$(BIN)/python bench/run.py --limits $(BUILD)/bench/liblowcast_limits.so $(ARGS)
	$(if $(ARGS),,$(BIN)/python bench/generate_cases.py)
	$(if $(ARGS),,$(BIN)/python bench/checkpoint_cases.py)
	$(if $(ARGS),,$(BIN)/python bench/quality_cases.py --only peer)

bench-products: $(BUILD)/.developer $(GGML)/.ready-$(GGML_VERSION)
	$(BIN)/cmake --build $(BUILD) --target lowcast_limits
	$(BIN)/python bench/product_cases.py $(ARGS)

bench-quality: $(VENV)/.group-test $(VENV)/.lowcast $(PEER)/.ready
	$(BIN)/python bench/quality_cases.py $(ARGS)

bench-memory: $(VENV)/.group-test $(VENV)/.lowcast
	$(BIN)/python bench/memory_cases.py $(ARGS)

bench-cluster: $(VENV)/.group-test $(VENV)/.lowcast
	PYTHONPATH=tests/python/common $(BIN)/python bench/cluster_cases.py $(ARGS)

lint: $(VENV)/.group-lint $(BUILD)/.developer
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	printf '%s\n' $(filter %.cc,$(CXX_FILES)) | \
	  xargs -n 1 -P "$$(getconf _NPROCESSORS_ONLN)" $(BIN)/clang-tidy --quiet -p $(BUILD)

format: $(VENV)/.group-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CXX_FILES)

docs: $(VENV)/.group-docs
	$(BIN)/mkdocs build

clean:
	rm -rf $(VENV) build

include tests/checks.mk

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("lowcast needs Python 3.10 or later; name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'pip>=25.1'
	@touch $@

.PRECIOUS: $(VENV)/.group-%
$(VENV)/.group-%: pyproject.toml $(VENV)/.created
	$(PIP) install --group $*
	@touch $@

$(VENV)/.lowcast: $(VENV)/.group-build $(CORE_FILES) $(BUILD_FILES) $(BUILD)/.exists
	@echo "Building lowcast. The first time takes a few minutes."
	$(PIP) install --no-build-isolation --editable . --config-settings build-dir=$(BUILD) \
	  --config-settings cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
	@touch $@

$(BUILD)/.exists:
	@mkdir -p $(BUILD) && touch $@

# The tests and benchmarks share the package's build of the core.
$(BUILD)/.developer: $(VENV)/.group-test $(VENV)/.lowcast
	$(BIN)/cmake -B $(BUILD) -DLOWCAST_BUILD_TESTS=ON --log-level=WARNING
	@touch $@
