SHELL := bash
PYTHON ?= python3
INPUT ?= examples/input
BIN := .venv/bin

# Passed through the environment, so that the shell never reads a user's path as code.
demo: export RIFFLE_INPUT := $(value INPUT)
demo: export RIFFLE_OUTPUT := $(or $(value OUTPUT),work/demo)

.PHONY: demo test bench

# --update lets the same output folder serve for another INPUT.
demo: .venv/core.stamp
	$(BIN)/riffle run --update -- "$${RIFFLE_INPUT/#\~/$$HOME}" "$${RIFFLE_OUTPUT/#\~/$$HOME}"

test: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadgroup -ra

bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks --write $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/%.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
