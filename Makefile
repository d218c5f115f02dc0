PYTHON ?= python3
VENV ?= .venv
COMPILER ?= .venv-compile
# More requirements for the virtual environment, such as "jax==0.10.2 torchvision".
WITH ?=

DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eo -m1 '^[0-9]+')
CUDA := $(shell [ -z "$(DRIVER)" ] || { [ "$(DRIVER)" -ge 580 ] && echo ,cuda13 || echo ,cuda12; })
PYTEST = $(VENV)/bin/python -m pytest -n auto --maxprocesses 8

.PHONY: test test-all test-compile test-notebooks notebooks demo benchmark lint

test: $(VENV)/installed
	$(PYTEST) $(if $(CUDA),,-m 'not thorough')

test-all: $(VENV)/installed
	$(PYTEST)

# XLA's GPU compiler and ptxas, without the rest of CUDA. They get an environment of their own,
# since JAX would otherwise look for that rest whenever it starts.
test-compile: $(COMPILER)/installed
	JAX_PLATFORMS=cpu $(COMPILER)/bin/python -m pytest -n auto --maxprocesses 8 tests/compile

test-notebooks: $(VENV)/installed
	$(VENV)/bin/pip install --quiet nbclient ipykernel
	$(PYTEST) tests/test_notebooks.py

notebooks:
	$(PYTHON) notebooks/refresh.py

demo: $(VENV)/installed
	$(VENV)/bin/python examples/digits.py

benchmark: $(VENV)/installed
	$(VENV)/bin/python -m benchmarks

lint: $(VENV)/installed
	$(VENV)/bin/pip install --quiet ruff mypy
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[test,demo$(CUDA)]' $(WITH)
	touch $@

$(COMPILER)/installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "test-compile needs Python 3.12 or later, for a JAX that compiles for every card: set PYTHON.")'
	$(PYTHON) -m venv $(COMPILER)
	$(COMPILER)/bin/pip install --quiet --editable '.[test]' nvidia-cuda-nvcc
	version=$$($(COMPILER)/bin/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(COMPILER)/bin/pip install --quiet jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version
	touch $@
