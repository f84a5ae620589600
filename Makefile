PYTHON ?= python3
VLLM_PYTHON ?= python3.14
ENGINE_PYTHON ?= python3.12
BIN := .venv/bin
SHIM := interpose/libconcordia.so
C_FILES = $(shell find interpose nccl_shim jit_handlers concordia tests tools -name '*.[ch]' -o -name '*.c[cu]*' -o -name '*.hpp')

.PHONY: test test-cu12 test-sglang lint sanitize demo gpu-check benchmark clean

test: lint $(SHIM) .venv/vllm/installed
	$(BIN)/pytest -n auto

# SGLang pins its own torch and has no build for Python 3.15. The import makes a skip an error.
test-sglang: CHECK_SGLANG = .venv/sglang/bin/pytest --noconftest tests/real_sglang/check_scheduler.py
test-sglang: export PYTHONPATH = $(CURDIR)/concordia/adapters
test-sglang: .venv/sglang/installed
	.venv/sglang/bin/python -c 'import sglang.srt.mem_cache.storage.backend_factory'
	.venv/sglang/bin/pytest tests/unit/integrations/test_sglang.py
	$(CHECK_SGLANG)
	SCHEDULER_OPTIONS='--page-size=2 --max-total-tokens=96' $(CHECK_SGLANG) -k 'memory or kv or tensor'
	SCHEDULER_OPTIONS=--attention-backend=triton SCHEDULER_SEED_COUNT=1 $(CHECK_SGLANG) -k memory

# torch 2.10 is PyPI's last CUDA 12 build. Only its files are read.
test-cu12: $(SHIM) .venv/cu12/installed
	FAKE_DRIVER_VERSION=12080 .venv/cu12/bin/pytest tests/unit/interpose/test_calls.py \
		tests/integration/test_session_handlers.py tests/integration/test_pinned_buffers.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run -Werror $(C_FILES)

sanitize: .venv/dev .venv/headers
	$(BIN)/python -m tools.sanitize address -n auto
	$(BIN)/python -m tools.sanitize thread -n auto

demo: .venv/demo
	$(BIN)/concordia demo

gpu-check: .venv/bench
	$(BIN)/pytest -m gpu -v -ra --confcutdir=tests/gpu tests/gpu

benchmark: .venv/bench
	$(BIN)/python -m tools.benchmark

$(SHIM): .venv/dev .venv/headers $(wildcard interpose/*.py interpose/forwarder/* */shim/* */shim/*/*)
	$(BIN)/python -m interpose.build -Werror -g

.venv/dev .venv/demo .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$(@F)]'
	touch $@

# torch pins the installed nvidia-cuda-runtime, so the other releases of cuda.h are kept apart.
.venv/headers: pyproject.toml | $(BIN)/python
	rm -rf .venv/cuda
	$(BIN)/pip install --quiet --no-deps --target .venv/cuda/cu12 'nvidia-cuda-runtime-cu12==12.8.*'
	$(BIN)/pip install --quiet --no-deps --target .venv/cuda/oldest 'nvidia-cuda-runtime==13.0.*'
	$(BIN)/pip install --quiet --no-deps --target .venv/cuda/newest 'nvidia-cuda-runtime==13.5.*'
	touch $@

# vLLM does not support Python 3.15. Its releases share one environment, each in its own directory.
.venv/vllm/installed: tests/real_vllm/requirements.txt
	$(VLLM_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --only-binary :all: --requirement $<
	for release in 0.26 0.36; do \
	  $(@D)/bin/pip install --quiet --no-compile --only-binary :all: --no-deps --upgrade \
	    --target $(@D)/$$release vllm==$$release.0 || exit; \
	done
	touch $@

# Without SGLang's GPU kernel packages, which no test imports.
.venv/sglang/installed: pyproject.toml tests/real_sglang/requirements.txt
	$(ENGINE_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet . --requirement tests/real_sglang/requirements.txt
	$(@D)/bin/pip install --quiet --no-deps 'sglang==1.0.*'
	touch $@

.venv/cu12/installed: pyproject.toml .venv/headers
	$(VLLM_PYTHON) -m venv $(@D)
	ln -sfn ../cuda $(@D)/cuda
	$(@D)/bin/pip install --quiet '.[cu12]' 'nvidia-cuda-nvrtc-cu12==12.8.*' psutil pycparser \
		pyelftools pytest pytest-timeout
	$(@D)/bin/pip install --quiet --no-deps 'torch==2.10.*' 'triton==3.6.*'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

clean:
	rm -rf .venv build $(SHIM)
