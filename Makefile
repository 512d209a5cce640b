PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the tests run on. The package itself takes any torch from 2.6 on.
TORCH ?= torch==2.13.0

.PHONY: setup demo test lint

setup: $(VENV)/installed

# An editable install copies the hook, so a change to it needs another.
$(VENV)/installed: pyproject.toml plugin/deconiep_hook.py plugin/deconiep_hook.pth
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/deconiep demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
