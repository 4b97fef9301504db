PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready

.PHONY: demo ready test check settings gpu

demo: $(INSTALLED)
	$(BIN)/python examples/digits.py demo

ready: $(READY)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

settings: $(READY)
	$(BIN)/python tools/write_settings.py

# Needs no install step and no download, as GPU clusters often allow neither.
gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -m gpu tests/networks/test_augment.py tests/train/test_device_path.py tests/tasks/test_gpu.py
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py

# The demo needs regraft alone. The tests and checks also need its extras and their own tools.
$(INSTALLED): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(READY): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable ".[dev]"
	touch $(INSTALLED) $@
