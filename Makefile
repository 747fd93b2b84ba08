PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests are run with. The demo needs none.
TORCH ?= torch==2.13.0

.PHONY: card demo tools lint pytest test thorough sanitize memcheck racecheck synccheck

demo: $(VENV)/has-gemmgen
	$(BIN)/gemmgen bench --batch_mode 1 --batch_count 8 -m 1024 -n 1024 -k 1024 --verify

tools: $(VENV)/has-tools

test: lint pytest

lint: tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

pytest: tools
	$(BIN)/pytest -n auto --dist worksteal

thorough: tools
	$(BIN)/pytest -n auto --dist worksteal --hypothesis-profile long

# For a machine with a card, in an environment that has the PyTorch for it.
card:
	$(PYTHON) -m pip install --quiet --editable '.[cuda,rocm,dev]'
	$(PYTHON) -m pytest -n auto -m gpu --hypothesis-profile long
	$(PYTHON) -m benchmarks

# After `make card`, on NVIDIA. The driver's failed calls are left out, since libraries probe with them.
sanitize: memcheck racecheck synccheck

memcheck racecheck synccheck:
	compute-sanitizer --tool $@ --report-api-errors no --error-exitcode 1 \
		$(PYTHON) -m pytest -q -m gpu --timeout 0 tests/test_parts.py

$(VENV)/has-gemmgen: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[cuda]'
	touch $@

# Compiling every module would take over half a minute of one core, and few are ever imported.
$(VENV)/has-tools: $(VENV)/has-gemmgen
	$(BIN)/pip install --quiet --no-compile --editable '.[cuda,rocm,dev]' '$(TORCH)'
	touch $@
