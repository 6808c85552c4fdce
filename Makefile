# Every target sets up .venv by itself. With a GPU, the first run also compiles the kernels.
#
#   PYTHON=python3    use that Python as it is, and install nothing
#   PACKS=folder      use the packs that `torch-cutlass build --output folder` made elsewhere
#   ARGS="..."        pass arguments on to the demo, pytest, the build or the benchmark
#   OTHER=python      for test-installs: another Python, with another torch, to run the wheel on

VENV := .venv
# What .venv gets. The package itself takes any torch from 2.11 on.
TORCH ?= torch==2.13.0
# Compiling every module that is installed would take longer than all the rest.
PIP_FLAGS := --quiet --no-compile
SUITES ?= train prefill decode
NEWEST := .venv-newest
# The tests of PyTorch's features, less those that spend their time in a C++ compiler.
NEWEST_TESTS := $(addprefix tests/,project/test_compat.py compiler/test_backend.py \
	compiler/test_options.py ops/test_distributed.py ops/test_export.py ops/test_accounting.py \
	ops/test_compile.py ops/test_transforms.py) \
	-m 'not gpu' -k 'not (aot_inductor or inductor_trains or entry_point)'

# Build tools export PYTHON for their own ends, so only the command line counts.
ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV)/bin/python
ENVIRONMENT := $(VENV)/.installed
endif
ifdef PACKS
# Paths reach the shell only as variables, so they may have any character in them.
unexport PACKS
export TORCH_CUTLASS_LIB_DIR := $(if $(filter /%,$(firstword $(value PACKS))),,$(CURDIR)/)$(value PACKS)
endif
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test test-installs test-newest install-newest lint docs build wheel bench packs

demo: packs
	$(PYTHON) examples/demo.py $(ARGS)

test: packs
	$(PYTHON) -m pytest $(ARGS)

# Takes minutes, and needs a package index.
test-installs: export OTHER_PYTHON := $(value OTHER)
test-installs: $(ENVIRONMENT)
	$(PYTHON) -m pytest tests/installs/check_routes.py $(ARGS)

test-newest: install-newest
	$(NEWEST)/bin/python -m pytest -p no:cacheprovider $(NEWEST_TESTS) $(ARGS)

install-newest: $(NEWEST)/.installed

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

docs: $(ENVIRONMENT)
	$(PYTHON) docs/make_api.py

build: $(ENVIRONMENT)
	$(PYTHON) -m torch_cutlass build $(ARGS)

wheel: $(ENVIRONMENT)
	$(PYTHON) -m pip wheel --verbose --no-build-isolation --no-deps --wheel-dir dist . $(ARGS)

bench: packs
	$(PYTHON) -m bench $(SUITES) $(ARGS)

packs: $(ENVIRONMENT)
ifdef PACKS
	@test -f "$$TORCH_CUTLASS_LIB_DIR/launcher.so" || { echo "$$TORCH_CUTLASS_LIB_DIR" \
		"has no launcher.so; \`torch-cutlass build --output FOLDER\` makes the packs" >&2; exit 1; }
else
	@if $(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; \
		then $(PYTHON) -m torch_cutlass build; fi
endif

$(VENV)/.installed: pyproject.toml setup.py
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install $(PIP_FLAGS) '$(TORCH)' 'setuptools>=77' numpy
	TORCH_CUTLASS_PACKS=none $(PYTHON) -m pip install $(PIP_FLAGS) --no-build-isolation -e '.[dev]'
	touch $@

$(NEWEST)/.installed: requirements-newest.txt
	test -x $(NEWEST)/bin/python || python3 -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install $(PIP_FLAGS) --no-cache-dir -r $<
	touch $@
