PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo
# Installing compiles the kernels.
INSTALLED_FROM := pyproject.toml constraints.txt $(wildcard src/bertie/runtimes/native/c/*)

.PHONY: demo test pytest test-all test-lowest lint gpu

demo: .venv/.installed
	$(BIN)/bertie finetune examples/support-train.csv --test examples/support-test.csv \
		--label-descriptions examples/support-labels.csv --unlabelled examples/support-inbox.csv \
		--out-of-scope examples/support-other.csv --out $(DEMO) --overwrite
	$(BIN)/bertie predict $(DEMO) --top-k 1 --explain "You took the money twice" \
		"What is the capital of Peru?"
	$(BIN)/bertie review examples/support-train.csv --top-k 5

test: lint pytest

pytest: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not large and not slow"

test-all: lint
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,convert]"
	$(BIN)/pytest -n 2 --dist loadfile

# The tests' own tools, such as transformers, take whichever versions suit the lowest of ours.
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) scripts/lowest_versions.py > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/lowest.txt --editable ".[dev]"
	.venv-lowest/bin/pytest -n 2 --dist loadfile -m "not large"

# It installs nothing, so that a GPU machine's own torch is the one that is tried.
gpu:
	PYTHONPATH=src $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: $(INSTALLED_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: $(INSTALLED_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/.installed
