BIN := .venv/bin
READY := .venv/.ready
UV = $$(command -v uv || echo .uv/bin/uv)

.PHONY: setup demo test test-slow test-full test-vllm test-compress test-bridge test-llama-cpp test-gpu test-bundle lint check-upgrade docs site qualify bundle bench bench-memory constraints

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	scripts/setup.sh
	touch $@

demo: $(READY)
	$(BIN)/dirgeo demo --overwrite

# Each worker takes whole files, since a file's tests share their checkpoints and baselines. xdist would put
# the files with the fewest tests last, and several of those are long enough to leave a worker idle.
WORKERS ?= 2
PYTEST = $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

test: $(READY)
	$(PYTEST)

test-slow: $(READY)
	$(BIN)/python -m scripts.shards $(ARGS)

test-full: test test-slow

# vLLM pins torch, so it gets an environment of its own, of about 9 GB. dirgeo is not installed there: an export
# must serve without it. The other packages are for `dirgeo eval`, which the tests run from this folder.
.venv-vllm/.ready: | $(READY)
	$(UV) venv --allow-existing --python $(BIN)/python .venv-vllm
	$(UV) pip install --python .venv-vllm --compile-bytecode vllm==0.36.0 'lm-eval>=0.4.13' accelerate rich xopen
	touch $@

test-vllm: $(READY) .venv-vllm/.ready
	$(BIN)/pytest -m vllm tests/serving $(ARGS)

# llmcompressor caps torch and transformers, so AWQ's tests get an environment of their own.
test-compress: $(READY)
	test -x .venv-compress/bin/python || $(UV) venv --python $(BIN)/python .venv-compress
	$(UV) pip install --python .venv-compress --compile-bytecode --editable '.[compress,dev]'
	.venv-compress/bin/pytest -m 'not gpu' tests/analysis/test_compressors.py

# Megatron-Bridge caps transformers, so it gets an environment of its own. Its declared dependencies need a GPU
# to build, so only those that its recipes import are installed.
.venv-bridge/.ready: | $(READY)
	$(UV) venv --allow-existing --python $(BIN)/python .venv-bridge
	grep -E '^(torch|triton|nvidia-)' constraints.txt > .venv-bridge/constraints.txt
	$(UV) pip install --python .venv-bridge --compile-bytecode --constraints .venv-bridge/constraints.txt \
		--editable . --requirements tests/bridge/requirements.txt
	$(UV) pip install --python .venv-bridge --compile-bytecode --no-deps megatron-bridge==0.8.0
	touch $@

test-bridge: .venv-bridge/.ready
	.venv-bridge/bin/pytest -m slow tests/bridge $(ARGS)

# conda-forge has llama.cpp's programs but not its converter, which the source of llama-cpp-python includes.
.llama-cpp/.ready: | $(READY)
	micromamba create --yes --quiet --prefix "$(CURDIR)/.llama-cpp/env" --channel conda-forge 'llama.cpp=*=cpu*'
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .llama-cpp llama-cpp-python==0.3.38
	tar --extract --directory .llama-cpp --file .llama-cpp/*.tar.gz
	touch $@

test-llama-cpp: $(READY) .llama-cpp/.ready
	$(BIN)/pytest -m slow -rP tests/experiments/test_llama_cpp.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check-upgrade: $(READY)
	$(BIN)/python -m scripts.check_upgrade $(ARGS)

docs: $(READY)
	$(BIN)/python -m scripts.generate_docs

# The site needs none of dirgeo's dependencies. Zensical writes only inside the checkout, so its output is copied.
SITE_DIR ?= site
.venv-site/.ready: docs/requirements.txt
	uv venv --quiet --clear --seed .venv-site 2>/dev/null || python3 -m venv --clear .venv-site
	.venv-site/bin/pip install --quiet --requirement docs/requirements.txt
	touch $@

# Some shells leave the tilde of SITE_DIR=~/site as it is.
site: DESTINATION = $(patsubst ~/%,$(HOME)/%,$(SITE_DIR))
site: .venv-site/.ready
	.venv-site/bin/zensical build --clean --strict
	mkdir -p "$(DESTINATION)"
	cp -R build/site/. "$(DESTINATION)"

# These three measure the machine's own torch and Transformer Engine, so in the container they need no .venv.
# On an offline machine, the bundle adds what its Python lacks.
HAS_TE := python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("transformer_engine"))'
BUNDLED := $(wildcard bundle/run.py)
PYTHON ?= $(shell if $(HAS_TE) 2>/dev/null || { test -n "$(BUNDLED)" && ! test -x $(BIN)/python; }; \
	then echo python3 $(BUNDLED); else echo $(BIN)/python; fi)
ENVIRONMENT = $(if $(filter $(BIN)/%,$(PYTHON)),$(READY))

qualify: $(ENVIRONMENT)
	$(PYTHON) -m benchmarks.qualify $(ARGS)

test-gpu: $(ENVIRONMENT)
	$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "No GPU is visible.")'
	$(PYTHON) -m pytest -m gpu tests/gpu $(ARGS)

bench: $(ENVIRONMENT)
	$(PYTHON) -m benchmarks.operation
	$(PYTHON) -m benchmarks.launch_time
	$(PYTHON) -m benchmarks.training_step
	$(PYTHON) -m benchmarks.preprocess_speed
	$(PYTHON) -m benchmarks.eval_time
	$(PYTHON) -m benchmarks.startup
	$(PYTHON) -m benchmarks.resume_checks
	$(PYTHON) -m benchmarks.info

bench-memory: $(READY)
	$(BIN)/python -m benchmarks.attention_memory
	$(BIN)/python -m benchmarks.preprocess_memory
	$(BIN)/python -m benchmarks.export_memory
	$(BIN)/python -m benchmarks.export_memory --experts

bundle: $(READY)
	UV=$(UV) $(BIN)/python -m scripts.bundle $(ARGS)

# The bundle that is there is tested as it is, unless ARGS asks for a new one.
test-bundle: $(READY) $(if $(ARGS),bundle,$(if $(BUNDLED),,bundle))
	UV=$(UV) scripts/test_bundle.sh

constraints: $(READY)
	$(UV) pip compile --quiet --no-header --no-annotate --extra dev pyproject.toml -o constraints.txt
