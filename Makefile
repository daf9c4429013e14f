PYTHON ?= python3
BIN := .venv/bin
# Every extra that runs on a CPU.
EXTRAS := dev,minari,minatar,tfds,video,wandb

.PHONY: demo test test-slow lint bench parity gpu-audit

.venv: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "coherl needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]' || { touch -t 200001010000 .venv; false; }
	$(BIN)/python -m compileall -q src
	touch .venv

# Dopamine brings TensorFlow (3.3 GB), so it lives apart. The file pins all that is needed: rlax's own
# dependencies would add a nightly TensorFlow Probability over the one that Dopamine has.
.venv-dopamine: benchmarks/dopamine-requirements.txt
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --no-deps --requirement $< || { touch -t 200001010000 $@; false; }
	touch $@

# CUDA's libraries (3 GB) live apart too. Compiling for a GPU needs them, but no card.
.venv-cuda: pyproject.toml
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --editable '.[cuda13]' || { touch -t 200001010000 $@; false; }
	touch $@

demo: .venv
	PATH="$(CURDIR)/$(BIN):$$PATH" scripts/demo.sh out/demo

test: .venv
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: .venv
	XLA_FLAGS= $(BIN)/pytest -q -m slow --durations 0

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv .venv-dopamine
	$(BIN)/coherl bench --dopamine .venv-dopamine/bin/python

gpu-audit: .venv-cuda
	.venv-cuda/bin/python benchmarks/gpu_audit.py

parity: .venv .venv-dopamine
	DOPAMINE_PYTHON=.venv-dopamine/bin/python $(BIN)/pytest -q -s parity/test_parity.py parity/test_rlax.py parity/test_redo.py parity/test_spr.py
