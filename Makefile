PYTHON ?= python3
VENV ?= .venv
# The release that the tests run against. Any that pyproject.toml allows will do: make demo TORCH=torch
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# The tests start many processes, and without bytecode files each of them would compile mutkern again.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest --numprocesses 2 --dist worksteal --durations 20
PRESETS := $(sort $(filter-out _%,$(basename $(notdir $(wildcard oracles/*.py)))))

.PHONY: demo test test-all lint reports

demo: $(VENV)/installed
	$(BIN)/mutkern audit examples/kda/checker.py --corpus corpora/kda

test: $(VENV)/installed
	$(PYTEST) -m "not slow"

test-all: $(VENV)/installed
	$(PYTEST)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# This continues an interrupted run. To start again, delete reports/presets/verdicts.jsonl.
reports: $(VENV)/installed
	$(BIN)/mutkern audit $(PRESETS) --corpus corpora --sample 2000 --stratify --no-explain --resume --format markdown --out reports/presets

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
