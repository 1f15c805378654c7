PYTHON ?= python3
VENV ?= .venv
UV ?= uv
BIN = $(VENV)/bin
LOWEST ?= $(VENV)/lowest

.PHONY: demo test test-all test-lowest lint bench clean

demo: $(VENV)/.examples
	$(BIN)/python examples/quickstart.py

# One BLAS thread for each of the two test processes.
test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-all: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

# The tests on the lowest versions that pyproject.toml allows. Needs uv.
test-lowest:
	$(UV) venv -q --clear --python $(PYTHON) $(LOWEST)
	$(UV) pip install -q --python $(LOWEST)/bin/python --resolution lowest-direct -e ".[test]"
	OPENBLAS_NUM_THREADS=1 $(LOWEST)/bin/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	set -e; for name in regression fit likelihoods modes self_check graphs graph_data diagnostics scale; do $(BIN)/python benchmarks/$$name.py; done

clean:
	rm -rf $(VENV) reports

# The stamp .NAME says that the extra NAME is installed.
$(VENV)/.%: pyproject.toml
	test -d $(BIN) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --no-compile -e ".[$*]"
	touch $@
