# Every target sets up what it needs, inside this folder.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test test-services lint bench services

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "lakemill needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	scripts/install-java.sh .venv/jdk
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --constraint constraints.txt --editable ".[all,dev]"
	touch $@

demo: $(READY)
	$(BIN)/lakemill demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

services: $(READY)
	scripts/install-services.sh .tools

test-services: services
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/services

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: services
	set -e; for script in benchmarks/[!_]*.py; do echo "== $$script"; $(BIN)/python $$script; done
