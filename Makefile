PYTHON ?= python3
VENV ?= .venv
COMPILER ?= .venv-compile
# More requirements for the virtual environment, such as "jax==0.10.2 torchvision".
WITH ?=
# More arguments for `make test`'s pytest.
TESTS ?=
# For `make test-compile`: whose ptxas, 12 or 13, and what it compiles for which cards. A T4 gets
# every program. The next get one for each kernel, and all that take routes which a T4 lacks. The
# cards that get only one for each kernel have the L4's routes and instructions.
TOOLKIT ?= 13
EVERY_PROGRAM ?= T4
TENSOR_CORES ?= L4 H100
EVERY_KERNEL ?= A100 RTX3090 B200 RTX5090
MESHES ?= A100

DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eo -m1 '^[0-9]+')
CUDA := $(shell [ -z "$(DRIVER)" ] || { [ "$(DRIVER)" -ge 580 ] && echo ,cuda13 || echo ,cuda12; })
PYTEST = $(VENV)/bin/python -m pytest -n auto --maxprocesses 8
# XLA takes the first ptxas on the PATH, even before its own package's.
PTXAS = $$(dirname $(abspath $(COMPILER))/lib/*/site-packages/nvidia/*/bin/ptxas)
COMPILE = PATH="$(PTXAS):$$PATH" JAX_PLATFORMS=cpu $(COMPILER)/bin/python -m pytest -n auto --maxprocesses 8
MACHINE_CODE = tests/compile/test_machine_code.py

.PHONY: test test-all test-compile test-notebooks test-porting notebooks docs pictures demo benchmark lint

test: $(VENV)/installed
	$(PYTEST) $(if $(CUDA),,-m 'not thorough') $(TESTS)

test-all: $(VENV)/installed
	$(PYTEST)

# XLA's GPU compiler and ptxas, without the rest of CUDA. They get an environment of their own,
# since JAX would otherwise look for that rest whenever it starts. Only JAX 0.11 and later, so
# Python 3.12 and later, compile for every card. Each card needs a process of its own.
test-compile: $(COMPILER)/installed
	for card in $(EVERY_PROGRAM); do $(COMPILE) --card $$card $(MACHINE_CODE) || exit; done
	for card in $(TENSOR_CORES); do $(COMPILE) --card $$card $(MACHINE_CODE) -m 'tensor_cores or not thorough' || exit; done
	for card in $(EVERY_KERNEL); do $(COMPILE) --card $$card $(MACHINE_CODE) -m 'not thorough' || exit; done
	for card in $(MESHES); do $(COMPILE) --card $$card tests/compile --ignore $(MACHINE_CODE) || exit; done

test-notebooks: $(VENV)/installed
	$(VENV)/bin/pip install --quiet nbclient ipykernel
	$(PYTEST) tests/tooling/test_notebooks.py tests/tooling/test_first_cell.py

# Whole models beside their PyTorch originals. It downloads two from Hugging Face.
test-porting: $(VENV)/installed
	$(VENV)/bin/pip install --quiet --editable '.[torch]'
	$(PYTEST) tests/convert/test_ported_models.py tests/convert/test_ported_linen.py tests/convert/test_pretrained.py

notebooks:
	$(PYTHON) notebooks/refresh.py

# The manual, in build/site, and a check of its API reference.
docs: $(VENV)/installed
	$(VENV)/bin/pip install --quiet --editable '.[docs]'
	mkdir -p build/pages
	ln -sf $(addprefix ../../,README.md CHANGELOG.md docs examples notebooks) build/pages
	$(VENV)/bin/mkdocs build --strict
	$(VENV)/bin/python -m pytest tests/tooling/manual

# Redraws docs/pictures, from three examples and the tour.
pictures: $(VENV)/installed
	$(VENV)/bin/pip install --quiet --editable '.[detector]' nbclient ipykernel
	$(VENV)/bin/python manual/pictures.py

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
	$(PYTHON) -c 'import sys; assert sys.version_info >= (3, 12), "set PYTHON to 3.12 or later"'
	$(PYTHON) -m venv $(COMPILER)
	$(COMPILER)/bin/pip install --quiet --editable '.[test]' $(WITH) nvidia-cuda-nvcc$(if $(filter 12,$(TOOLKIT)),-cu12)
	version=$$($(COMPILER)/bin/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(COMPILER)/bin/pip install --quiet jax-cuda$(TOOLKIT)-plugin==$$version jax-cuda$(TOOLKIT)-pjrt==$$version
	touch $@
