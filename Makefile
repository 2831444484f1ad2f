PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
SUITE ?= throughput
WORKERS ?= 2
BIN := .venv/bin
# Each file runs on one worker, in order, so that its module-scoped fixtures are built once.
PARALLEL = --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: serve test test-install test-bench test-cuda test-ray test-load test-browser sim soak docs lint bench bench-gpu

serve: .venv/installed
	$(BIN)/samebits serve $(MODEL) $(ARGS)

test: .venv/installed-test
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-install: .venv/installed-test
	$(BIN)/pytest -m install $(ARGS)

test-bench: .venv/installed-test
	$(BIN)/pytest -m bench tests/manual $(ARGS)

test-cuda: .venv/installed-test .venv/installed-cuda
	$(BIN)/pytest $(PARALLEL) --dist worksteal --device cuda tests/conformance tests/cuda/*.py $(ARGS)

test-ray: .venv/installed-test .venv/installed-ray
	tests/ray/run $(BIN)/python $(ARGS)

test-load: .venv/installed-test .venv/load/installed
	LOAD_TOOLS=.venv/load tests/isolated $(BIN)/python tests/load/test_*.py $(ARGS)

test-browser: .venv/installed-test .venv/installed-browser
	$(BIN)/pytest tests/browser/*.py $(ARGS)

soak: .venv/installed-test
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

sim: .venv/installed
	PYTHONPATH=tests $(BIN)/python -m sim $(ARGS)

docs: .venv/installed
	$(BIN)/python tests/reference.py

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python benchmarks/$(SUITE).py --model $(MODEL) $(ARGS)

bench-gpu: .venv/installed-bench .venv/installed-cuda
	$(BIN)/pip install --quiet transformers
	$(BIN)/python benchmarks/gpu.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# Apart, since they need other versions of what the tests use, and aiperf runs on no Python after 3.13.
.venv/load/installed: | $(BIN)/pip
	PYENV_VERSION=3.13 python3.13 -m venv .venv/load
	.venv/load/bin/pip install --quiet --no-compile aiperf==0.13.0 guidellm==0.8.1
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
