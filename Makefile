PYTHON ?= python3
INPUT ?= README.md docs/*.md
JOBS ?= 2
BIN := .venv/bin

.PHONY: demo quick test floors lint bench docs pins

demo: .venv/.core
	@$(BIN)/anabranch example demo $(INPUT) $(ARGS)

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile its modules anew.
test: .venv/.dev
	$(BIN)/python -m compileall -q src tests
	@$(MAKE) --no-print-directory --jobs 2 --output-sync lint $(if $(ARGS),,floors ARGS=--light)
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadscope $(ARGS)

quick:
	@$(MAKE) --no-print-directory test ARGS='-m "not servers and not slow" $(ARGS)'

floors: .venv/.dev
	$(BIN)/python tests/support/floors.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m bench $(ARGS)

docs: .venv/.dev
	$(BIN)/mkdocs $(or $(ARGS),build)

# Needs uv.
pins:
	uv pip compile pyproject.toml requirements-dev.in --extra all --extra testing --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements-dev.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("anabranch needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable .
	@touch $@

.venv/.dev: .venv/.core
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps coherence-client==2.0.4
	@touch $@
