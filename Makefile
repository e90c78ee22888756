PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo

.PHONY: demo test test-all lint gpu

demo: .venv/.installed
	$(BIN)/bertie finetune examples/support-train.csv --test examples/support-test.csv \
		--model minilm --out $(DEMO) --overwrite
	$(BIN)/bertie predict $(DEMO) --top-k 2 "You took the money twice" \
		"It has been two weeks and no parcel" "The screen goes black when I tap Share"

test: lint
	$(BIN)/pytest -n 2 --dist loadfile -m "not large"

test-all: lint
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,convert]"
	$(BIN)/pytest -n 2 --dist loadfile

gpu: .venv/.installed-dev
	$(BIN)/python benchmarks/gpu.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/.installed
