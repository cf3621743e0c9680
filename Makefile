PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-quick test-all test-gpu lint benchmarks install

run: install  ## Train locally. Settings: make run ARGS="train.steps=50"
	$(BIN)/python -m workflows.train $(ARGS)

test: install
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not slow and not gpu" $(ARGS)

test-quick: install  ## The decisions, with no subprocess: under 30 s.
	$(BIN)/python -m pytest tests/unit $(ARGS)

test-all: install
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

test-gpu: install  ## The checks that need a real GPU. Without one they are skipped, with the reason.
	$(BIN)/python -m pytest -m gpu tests/gpu $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: install  ## All of them, or some: make benchmarks ARGS="launch staging"
	$(BIN)/python -m benchmarks $(ARGS)

# pip compiles no editable install, and under PYTHONDONTWRITEBYTECODE every rank would do it afresh.
install: $(VENV)/.installed
	@$(BIN)/python -m compileall -q rankwise launchers workflows hydra_plugins

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rankwise needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing rankwise and torch in $(VENV), which takes a few minutes. Details: $(VENV)/install.log"
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]' >$(VENV)/install.log 2>&1 \
		|| { tail -n 30 $(VENV)/install.log; exit 1; }
	@touch $@
