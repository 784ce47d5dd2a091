PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST := .venv/oldest
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
KERNEL_PACKAGES := $(dir $(wildcard kernels_src/*/torch-ext/*/__init__.py hub_kernels/cli/template/torch-ext/*/__init__.py))

.PHONY: demo test test-oldest lint ops families cuda

# Where there is no CUDA toolkit, PyPI's will do.
NVCC_READY := $(if $(shell command -v nvcc)$(CUDA_HOME),$(READY),.venv/.nvcc)

demo: $(if $(shell command -v nvidia-smi),$(NVCC_READY),$(READY))
	$(BIN)/hub-kernels demo $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

# What talks to transformers or the Hub, on the oldest supported versions of both.
test-oldest: $(OLDEST)/.ready
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(PYTEST) tests/integrations tests/generation tests/distributed tests/packed \
		tests/hub/test_hub.py tests/hub/test_publish.py \
		tests/models/ssm/test_mamba3_generation.py tests/models/ssm/test_mamba3_checkpoints.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy hub_kernels models examples tools
	@# A kernel's package is whole only with what the builder adds to it.
	rm -rf build/packages && mkdir -p build/packages && cp -rp $(KERNEL_PACKAGES) build/packages
	for package in build/packages/*; do cp -rp kernels_src/common/python/. $$package; done
	$(BIN)/mypy build/packages/*

# Writes the modules of hub_kernels.ops from the kernels' definitions.
ops: $(READY)
	$(BIN)/python tools/write_ops.py

# Writes the tables of docs/families.md.
families: $(READY)
	$(BIN)/python tools/write_families.py

# Compiles every kernel for the release archs. It needs no GPU.
cuda: $(NVCC_READY)
	$(BIN)/hub-kernels build --backend cuda --out dist $(ARGS)

$(READY): pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

# A CUDA build of torch pins the toolkit itself. Beside a CPU build, take the version that the release is built with.
.venv/.nvcc: $(READY)
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[cuda]' \
		"cuda-toolkit==$$($(BIN)/python -c 'import torch; print(torch.version.cuda or "13.0")').*"
	touch $@

$(OLDEST)/.ready: requirements-oldest.txt | $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OLDEST) --requirement requirements-oldest.txt
	touch $@
