PYTHON ?= python3
# Known releases, so that a new one can neither fail the checks nor send pip on a search of hours.
LOCK ?= constraints.txt
BIN := .venv/bin

.PHONY: demo test lint lock

demo: .venv/core.stamp
	$(BIN)/netslim demo

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock:
	rm -rf .venv
	$(MAKE) LOCK= .venv/dev.stamp
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev.stamp: pyproject.toml $(LOCK) | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]" $(addprefix -c ,$(LOCK))
	touch $@
