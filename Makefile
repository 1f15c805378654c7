PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench clean

demo: $(VENV)/.examples
	$(BIN)/python examples/quickstart.py

# One BLAS thread for each of the two test processes.
test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	set -e; for name in regression fit graphs diagnostics scale; do $(BIN)/python benchmarks/$$name.py; done

clean:
	rm -rf $(VENV) reports

# The stamp .NAME says that the extra NAME is installed.
$(VENV)/.%: pyproject.toml
	test -d $(BIN) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
