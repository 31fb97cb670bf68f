# Each target sets up its environment when it needs to. PYTHON chooses the interpreter that .venv is made from.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL ?= $(@D)/bin/python -m pip install --disable-pip-version-check --quiet
# Each worker starts on a contiguous half of the tests, so that few module fixtures are built twice.
WORKERS := -n 2 --dist worksteal
API_MODULES := optimizers models models.decoding tasks data data.sources.formats rl timeseries \
	serializers pretrained checkpoint config report errors

.PHONY: train test test-slow test-alone test-cuda lint docs

train: .venv/base
	$(BIN)/python train.py --gin_file=configs/sm3_transformer.gin $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest $(WORKERS) -m 'not slow'

# Most of their time is compilation, which nearly halves if LLVM does not optimize. XLA's own passes still run.
test-slow: .venv/installed
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python -m pytest $(WORKERS) -m slow

# The optimizers, with only JAX and Optax beside them.
test-alone: .venv-alone/installed
	PYTHONPATH=. .venv-alone/bin/python scripts/check_optimizers_alone.py

# Steps as the H100's compiler makes them. It needs no card, and about 6 GB of disk.
test-cuda: .venv-cuda/installed
	JAX_PLATFORMS=cpu SKETCHAX_REQUIRE_CUDA=1 XLA_FLAGS=--xla_backend_optimization_level=0 \
		.venv-cuda/bin/python -m pytest $(WORKERS) -m cuda tests/accelerator tests/optimizers/test_compiled.py \
		tests/optimizers/test_mosaic.py

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# pdoc reports an unresolved name as a warning, which -W turns into a failure.
docs: .venv/installed
	$(BIN)/python -W error::UserWarning -m pdoc --docformat google --output-directory build/api \
		$(addprefix sketchax.,$(API_MODULES))

.venv/pyvenv.cfg .venv-alone/pyvenv.cfg .venv-cuda/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { \
		echo "Sketchax needs Python 3.14, and '$(PYTHON)' is not. Try: make $(MAKECMDGOALS) PYTHON=/path/to/python" >&2; \
		exit 1; }
	$(PYTHON) -m venv $(@D) || { rm -f $@; exit 1; }

.venv/base: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) -c constraints.txt -e .
	@touch $@

.venv/installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) -c constraints.txt -e '.[dev]'
	@touch $@ .venv/base

.venv-alone/installed: constraints.txt | .venv-alone/pyvenv.cfg
	$(INSTALL) -c constraints.txt jax optax
	@touch $@

.venv-cuda/installed: pyproject.toml constraints.txt | .venv-cuda/pyvenv.cfg
	$(INSTALL) --no-compile -c constraints.txt -e '.[pretrained]' 'jax[cuda13]' hypothesis pytest pytest-xdist
	@touch $@
