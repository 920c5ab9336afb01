PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-parity/bin
SOURCES := visuomotor terra_jax configs tests benchmarks setup.py

.PHONY: install demo test lint parity lock sample
.DELETE_ON_ERROR:

install: .venv/runtime.installed

demo: .venv/runtime.installed
	$(BIN)/visuomotor demo --workdir runs/demo

test: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/dev.installed
	$(BIN)/ruff check $(SOURCES)
	$(BIN)/ruff format --check $(SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

parity: .venv-parity/parity.installed
	$(PEERS)/pytest tests/parity

bench-loader bench-features: bench-%: .venv-parity/parity.installed
	$(PEERS)/python -m benchmarks.$*

bench-%: .venv/dev.installed
	$(BIN)/python -m benchmarks.$*

# Installs requirements/NAME.txt and this checkout into the folder of the target, FOLDER/NAME.installed.
define install_lock
	@test -x $(@D)/bin/pip || { \
	  $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11 ...")' \
	  && $(PYTHON) -m venv $(@D); }
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $< $(1)
	$(@D)/bin/pip install --quiet --no-deps --editable .
	@touch $@
endef

.venv/%.installed: requirements/%.txt setup.py
	$(call install_lock)

.PRECIOUS: .venv/%.installed

# PyTorch's dependencies differ between its CPU and CUDA builds, so pip resolves them.
.venv-parity/parity.installed: requirements/parity.txt setup.py
	$(call install_lock)
	$(PEERS)/pip install --quiet --constraint $< torch==2.13.0

# Needs uv. Delete a lock first to upgrade it.
COMPILE := uv pip compile setup.py --quiet --universal --python-version 3.11 --no-header --no-annotate
lock:
	$(COMPILE) --extra sim --extra test --extra lint --output-file requirements/dev.txt
	$(COMPILE) --constraint requirements/dev.txt --output-file requirements/runtime.txt
	$(COMPILE) --constraint requirements/runtime.txt --extra parity --output-file requirements/parity.txt

# Records the demo's sample again. Needs OpenGL.
sample: .venv/dev.installed
	$(BIN)/visuomotor record runs/sample --episodes 8 --max-steps 100
	$(BIN)/python -c 'import visuomotor; from visuomotor.commands import SAMPLE; \
	  from visuomotor.data.video_pack import pack; pack(visuomotor.open_dataset("runs/sample"), SAMPLE, crf=22)'
