PYTHON ?= python3
VENV ?= .venv
# The release that the tests run against, unless the environment already has one. For a driver that supports
# only CUDA 12: make demo TORCH=torch==2.10.0
TORCH ?= $(if $(wildcard $(VENV)/lib/python*/site-packages/torch-*),torch,torch==2.13.0)
BIN := $(VENV)/bin
# The tests start many processes, and without bytecode files each of them would compile mutkern again.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest --numprocesses 2 --dist worksteal --durations 20
PRESETS := $(sort $(filter-out _%,$(basename $(notdir $(wildcard oracles/*.py)))))

.PHONY: demo test test-all lint reports

# With this seed, even a small sample has the fault that the README describes.
demo: $(VENV)/runnable
	$(BIN)/mutkern audit examples/kda/checker.py --corpus corpora/kda --seed 1 --within 85
	@$(BIN)/mutkern report --verbose | sed -n '/split-exp/{s/^/\nThis missed fault models a real bug:\n/p;q}'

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
reports: $(VENV)/runnable
	$(BIN)/mutkern audit $(PRESETS) --corpus corpora --sample 2000 --stratify --no-explain --resume --format markdown --out reports/presets

define install
$(PYTHON) -m venv $(VENV)
$(BIN)/pip install --quiet "$(TORCH)" --editable "$(1)"
endef

$(VENV)/runnable: pyproject.toml
	$(call install,.)
	touch $@

# With the development tools.
$(VENV)/installed: pyproject.toml
	$(call install,.[dev])
	touch $@ $(VENV)/runnable
