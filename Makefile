PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal --durations 10

.PHONY: install demo lint quick test test-slow test-all gpu-test

install: .venv/.installed

# The second brings the extras and the tools as well, which the demo can do without.
.venv/.installed .venv/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.$(if $(findstring -dev,$@),[dev])'
	touch .venv/.installed $@

# The slow tests of GGUF files run them in these, and skip without them.
.venv/ollama: | .venv/.installed-dev
	-! command -v micromamba || micromamba create -qy --prefix '$(CURDIR)/$@' -c conda-forge 'ollama=0.24*=cpu*'

.venv/llama.cpp: | .venv/.installed-dev
	-! command -v micromamba || micromamba create -qy --prefix '$(CURDIR)/$@' -c conda-forge 'llama.cpp=9222=cpu*'

demo: install
	$(BIN)/tunewright sft

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: .venv/.installed-dev
	$(PYTEST) -m 'quick and not slow and not processes'

test: lint
	$(PYTEST) -m 'not slow'

test-slow: .venv/llama.cpp .venv/ollama
	$(PYTEST) -m slow

test-all: test test-slow

# It installs nothing, since a GPU machine may have no network. It needs Tunewright's own libraries and pytest.
gpu-test: GPU_PYTHON ?= $(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON))
gpu-test:
	$(GPU_PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch finds no GPU"'
	$(GPU_PYTHON) -m recipes.doctor train=true
	$(GPU_PYTHON) -m pytest -m gpu
