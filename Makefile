PYTHON ?= python3
SUITE ?= default

BIN := .venv/bin
READY := .venv/ready

# One shell word, whatever the variable holds: spaces, quotes or dollar signs.
quoted = '$(subst ','\'',$(value $1))'
option = $(if $(value $2),$1 $(call quoted,$2))
OPTIONS = $(call option,--devices,GPUS) $(call option,--data,DATA) $(ARGS)
OWN = $(call option,--script,SCRIPT)
# Make would expand what a user's command holds, to put it in the environment.
unexport SCRIPT

# Most tests wait on one process at a time, which leaves a core for another test.
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal -p no:benchmark
SPEED := $(wildcard tests/benchmarks/test_*.py) --tb=line --benchmark-columns=median,iqr,rounds

.PHONY: test-versions test-stacks
.PHONY: nightly gate-study predict-score rehearsal
.PHONY: help setup bench smoke test test-fast test-thorough perf diagnose-score system-check lint gpu-check
# Two targets at once would spoil each other's timings.
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-15s %s\n", $$1, $$2 }' Makefile

setup: $(READY) ## Install scalemark, PyTorch and the development tools: [TORCH_BACKEND=cu126]
	@echo 'Set-up is done. To use scalemark by name: . .venv/bin/activate'

# These are not echoed, because a user's command may hold a token.
bench: $(READY) ## Measure scaling: [GPUS=8] [SUITE=default] [DATA=path] [SCRIPT='python train.py'] [ARGS=...]
	@$(BIN)/scalemark run $(call quoted,SUITE) $(OWN) $(OPTIONS)

smoke: $(READY) ## A quick run that shows whether everything works
	@$(BIN)/scalemark run smoke $(OPTIONS)

nightly: SUITE = nightly
nightly: $(READY) ## Check, measure and gate: [SUITE=nightly-short] [GPUS=8] [SCRIPT=...] [STATE=dir] [ACCEPT=1] [SCHEDULED=1]
	@$(BIN)/scalemark nightly $(call option,--state,STATE) $(call option,--out,OUT) \
		$(call option,--threshold,THRESHOLD) $(call option,--drift,DRIFT) \
		$(if $(filter 1,$(ACCEPT)),--accept) $(if $(filter-out 0,$(SCHEDULED)),--scheduled) \
		$(OWN) -- $(call quoted,SUITE) $(OPTIONS)

gate-study: $(READY) ## Count the gate's false alarms and catches on 21 real nights, or on [RUNS='dir dir ...']
	$(BIN)/python -m scripts.$(if $(RUNS),gate_study $(RUNS),night_study) $(ARGS)

test: $(READY) ## Run the tests, on both frameworks, two at a time: [ARGS='-k name -n 0']
	$(BIN)/scalemark setup-mxnet --device-type cpu
	$(PYTEST) -m 'not thorough' $(ARGS)

test-thorough: $(READY) ## Run the further tests that CI has no time for
	$(BIN)/scalemark setup-mxnet --device-type cpu
	$(PYTEST) -m thorough $(ARGS)

test-fast: $(READY) ## Run the tests that start no framework and no browser
	$(PYTEST) -m 'not slow' $(ARGS)

TEST_ENVS ?= .test-envs
PYTHON39 ?= 3.9
# Takes a name, a Python and packages. uv keeps what is there, and finishes what was interrupted.
UV := $(BIN)/python scripts/with_mirrors.py $(BIN)/uv --quiet
test_env = $(UV) venv --allow-existing --python $2 $(call quoted,TEST_ENVS)/$1 && \
	$(UV) pip install --python $(call quoted,TEST_ENVS)/$1/bin/python \
	$(if $(filter cpu,$(TORCH_BACKEND)),--torch-backend cpu) $3

test-versions: $(READY) ## Try a script on PyTorch 2.1, 2.5 and 2.14: [TORCH_BACKEND=cpu] [PYTHON39=path] [TEST_ENVS=dir]
	$(call test_env,torch-2.1,$(call quoted,PYTHON39),'torch==2.1.*' 'numpy<2' packaging)
	$(call test_env,torch-2.5,3.11,'torch==2.5.*' numpy)
	$(call test_env,torch-2.14,3.11,'torch==2.14.*' numpy)
	TEST_ENVS=$(call quoted,TEST_ENVS) $(BIN)/python -m pytest tests/versions/test_*.py $(ARGS)

STACKS := torch transformers accelerate lightning deepspeed torchdata safetensors tensorboard

test-stacks: $(READY) ## Try scripts that use Transformers, Lightning and others: [STACKS_PYTHON=path]
	$(if $(STACKS_PYTHON),,$(call test_env,stacks,3.11,--constraint constraints.txt $(STACKS)))
	STACKS_PYTHON=$(if $(STACKS_PYTHON),$(call quoted,STACKS_PYTHON),$(call quoted,TEST_ENVS)/stacks/bin/python) \
		$(BIN)/python -m pytest tests/stacks/test_*.py $(ARGS)

perf: $(READY) ## Measure the runners against plain baselines: [CIFAR10=path] [IMAGENET=path]
	$(BIN)/python -m pytest $(SPEED) -m 'not gpu' $(ARGS)

diagnose-score: $(READY) ## Plant real faults, and count how often diagnose names them
	$(BIN)/python tests/faults/score.py

predict-score: $(READY) ## Predict published series from their smaller counts: SERIES=file.csv
	$(BIN)/python scripts/predict_score.py $(call quoted,SERIES)

system-check: $(READY) ## Slow checks: network namespaces, random kills, both install routes
	$(BIN)/python -m pytest tests/system/test_*.py $(ARGS)

# The CPU does the work of every card, and MXNet has no stand-in.
REHEARSED := --workload resnet8-cifar10 --runner torch-ddp --runner torch-dp \
	--per-device-batch 2 --global-batch 8 --repeats 1 --steps 2 --warmup 1
MACHINE ?= dgx-a100

rehearsal: $(READY) ## make bench GPUS=8 on stand-in GPUs, with small sizes; needs a C compiler: [MACHINE=dgx-1]
	$(BIN)/python -m tests.rehearsal.cuda_shell $(call quoted,MACHINE) $(BENCH) GPUS=8 \
		TORCH_BACKEND=keep ARGS="$(REHEARSED) --out $$(mktemp -d)/rehearsal $(ARGS)"

ACTIONLINT_VERSION := 1.7.12
PINNED_ACTIONLINT := .venv/actionlint-$(ACTIONLINT_VERSION)/bin/actionlint
ACTIONLINT ?= $(PINNED_ACTIONLINT)

lint: $(READY) $(filter $(PINNED_ACTIONLINT),$(ACTIONLINT)) ## Check style, types, the import rules and the workflows
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(ACTIONLINT) -config-file .github/actionlint.yaml .github/workflows/*.yml

# Not a part of $(READY), so that a machine which only measures needs no way to conda-forge.
$(PINNED_ACTIONLINT): | $(READY)
	$(BIN)/python scripts/with_mirrors.py $(BIN)/uv run --quiet --no-project --python $(BIN)/python \
		scripts/install_actionlint.py $(ACTIONLINT_VERSION) $(@:/bin/actionlint=)

# A GPU node often has no network, but has a Python that already holds all of these.
NEEDED := charset_normalizer cv2 filelock jinja2 matplotlib numpy pandas PIL psutil pynvml rich scipy typer \
	torch torchvision pytest pytest_benchmark
HAS_ALL := import sys; from importlib.util import find_spec; sys.exit(not all(map(find_spec, sys.argv[1:])))

gpu-check: ## Check every GPU path on one card, and leave results/gpu-check.txt to send us: [MINUTES=9]
	@set -e; python=$(call quoted,PYTHON); \
	if [ -d .venv ] || ! "$$python" -c '$(HAS_ALL)' $(NEEDED); then \
		$(SETUP); python=$(BIN)/python; \
	fi; \
	export PYTHONPATH="$$PWD/src:$$PWD/runners$${PYTHONPATH:+:$$PYTHONPATH}"; \
	exec "$$python" -m tests.gpu.driver $(call option,--minutes,MINUTES) $(OPTIONS)

# Named apart, because `make -n` really runs any recipe that spells out $(MAKE).
SETUP = $(MAKE) --silent --no-print-directory setup
BENCH = $(MAKE) --no-print-directory bench

# The driver or the cards may have changed since .venv was built. This only reads.
OTHER_BUILD := $(and $(filter-out help,$(MAKECMDGOALS)),$(wildcard $(READY)),$(realpath $(BIN)/python), \
	$(shell $(BIN)/python -S scripts/torch_build.py $(call quoted,TORCH_BACKEND) --stale),other-build)

$(READY): pyproject.toml constraints.txt $(if $(realpath $(BIN)/python),,missing-python) $(OTHER_BUILD)
	@sh scripts/setup.sh $(call quoted,PYTHON) $(call quoted,TORCH_BACKEND) '$?'
	@touch $@

.PHONY: missing-python other-build
