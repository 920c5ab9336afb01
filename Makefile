PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-parity/bin
SOURCES := visuomotor terra_jax uvt_jax robointer_jax configs launch tests benchmarks notebooks setup.py
# The installs compile nothing, so Python must keep what it compiles. Otherwise each process starts 5 s later.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-pod test-wheel lint parity lock sample
.DELETE_ON_ERROR:

install: .venv/runtime.installed

demo: .venv/runtime.installed
	$(BIN)/visuomotor demo --workdir runs/demo

test: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist loadfile tests/slow

test-pod: .venv/dev.installed
	$(BIN)/pytest tests/pod

test-wheel: .venv/dev.installed
	$(BIN)/pytest tests/wheel

lint: .venv/dev.installed
	$(BIN)/ruff check $(SOURCES)
	$(BIN)/ruff format --check $(SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

parity: .venv-parity/parity.installed .venv-lerobot/lerobot.installed .venv-openpi/openpi.installed
	$(PEERS)/pytest tests/parity

bench-loader bench-features bench-policy bench-tracking bench-generate bench-world: bench-%: .venv-parity/parity.installed
	$(PEERS)/python -m benchmarks.$*

bench-tracking: bench-annotate

bench-lerobot: .venv/dev.installed .venv-lerobot/lerobot.installed
	$(BIN)/python -m benchmarks.lerobot

bench-%: .venv/dev.installed
	$(BIN)/python -m benchmarks.$*

# Installs requirements/NAME.txt and this checkout into the folder of the target, FOLDER/NAME.installed.
# Of lpips only the weights are read, which need no PyTorch.
define install_lock
	@test -x $(@D)/bin/pip || { \
	  $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11 ...")' \
	  && $(PYTHON) -m venv $(@D); }
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $< lpips==0.1.4 $(1)
	$(@D)/bin/pip install --quiet --no-deps --editable .
	@touch $@
endef

.venv/%.installed: requirements/%.txt setup.py
	$(call install_lock)

.PRECIOUS: .venv/%.installed

# PyTorch's dependencies differ between its CPU and CUDA builds, so pip resolves them. Of LIBERO, only the task
# lists and initial states are used, which need no dependency of its own.
.venv-parity/parity.installed: requirements/parity.txt setup.py
	$(call install_lock,hf-libero==0.1.6)
	$(PEERS)/pip install --quiet --constraint $< torch==2.13.0

# Only what lerobot's dataset classes import; torchcodec also needs FFmpeg's shared libraries. lerobot 0.4.4 reads
# format v3.0 alone, so the folder v2 holds the last release that reads v2.x, with the `datasets` that it needs.
# The folder models holds the timm that OpenVLA pins, and a lerobot whose pi0.5 needs no fork of transformers.
.venv-lerobot/lerobot.installed: requirements/lerobot.txt requirements/lerobot-v2.txt requirements/lerobot-models.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $< lerobot==0.4.4
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $(word 2,$^) --upgrade --target $(@D)/v2
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $(word 3,$^) --upgrade --target $(@D)/models \
	  --ignore-requires-python
	@touch $@

# The released client needs NumPy 1.
.venv-openpi/openpi.installed: requirements/openpi.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $<
	@touch $@

# Needs uv. Delete a lock first to upgrade it.
RESOLVE := uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
COMPILE := $(RESOLVE) setup.py
LEROBOT_IMPORTS := accelerate 'av<16' 'datasets<5' 'huggingface-hub<0.36' jsonlines 'pandas<3' \
  torch==2.14.1 torchcodec torchvision==0.29.1
lock:
	$(COMPILE) --extra s3 --extra sim --extra test --extra lint --output-file requirements/dev.txt
	$(COMPILE) --constraint requirements/dev.txt --extra s3 --output-file requirements/runtime.txt
	$(COMPILE) --constraint requirements/runtime.txt --extra parity --output-file requirements/parity.txt
	printf '%s\n' $(LEROBOT_IMPORTS) | $(RESOLVE) - --output-file requirements/lerobot.txt
	printf '%s\n' openpi-client typing-extensions | $(RESOLVE) - --output-file requirements/openpi.txt

# Records the demo's sample again. Needs OpenGL.
sample: .venv/dev.installed
	$(BIN)/visuomotor record runs/sample --episodes 8 --max-steps 100
	$(BIN)/python -c 'import visuomotor; from visuomotor.commands import SAMPLE; \
	  from visuomotor.data.video_pack import pack; pack(visuomotor.open_dataset("runs/sample"), SAMPLE, crf=22)'
