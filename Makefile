PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Each of the many processes that tests and benchmarks start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test gpu-test lint bench soak

demo: $(INSTALLED)
	$(BIN)/goodput demo

test: $(INSTALLED)
	$(BIN)/pytest

gpu-test: $(INSTALLED)
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.checkpoints --gpu-only

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

soak: $(INSTALLED)
	FAULTS=500 KILLS=200 $(BIN)/pytest -s tests/drill/test_soak.py tests/checkpoint/test_saves_in_a_job.py -k "soak or sigkills"

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
