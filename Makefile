PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test check gpu

demo: $(READY)
	$(BIN)/python examples/digits.py demo

test: $(READY)
	$(BIN)/python -m pytest -n 2

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
