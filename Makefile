PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests are run with. The demo needs none.
TORCH ?= torch==2.13.0

.PHONY: card demo test

demo: $(VENV)/has-gemmgen
	$(BIN)/gemmgen bench --batch_mode 1 --batch_count 8 -m 1024 -n 1024 -k 1024 --verify

test: $(VENV)/has-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -n auto

# For a machine with a card, in an environment that has the PyTorch for it.
card:
	$(PYTHON) -m pip install --quiet --editable '.[cuda,rocm,dev]'
	$(PYTHON) -m pytest -n auto -m gpu
	$(PYTHON) -m benchmarks

$(VENV)/has-gemmgen: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[cuda]'
	touch $@

$(VENV)/has-tools: $(VENV)/has-gemmgen
	$(BIN)/pip install --quiet --editable '.[cuda,rocm,dev]' '$(TORCH)'
	touch $@
