PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint quick gpu-test

install: .venv/.installed

# The second brings the extras and the tools as well, which the demo can do without.
.venv/.installed .venv/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.$(if $(findstring -dev,$@),[dev])'
	touch .venv/.installed $@

demo: install
	$(BIN)/python -m recipes.sft

test: lint
	$(BIN)/pytest --numprocesses 2

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: .venv/.installed-dev
	$(BIN)/pytest -m 'not processes and not gpu'

gpu-test: .venv/.installed-dev
	$(BIN)/pytest -m gpu
