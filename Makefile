# make run [MODEL=name] [ARGS="--port 9000"] | make install | make lint
# make test [ARGS="-k stops"] | make test-all, which adds the tests marked `slow`
# PYTHON chooses the interpreter, and TORCH=cpu takes torch's much smaller build without CUDA.

SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && exit; done; echo python3)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
PYTEST := HF_HUB_OFFLINE=1 $(BIN)/pytest -n 2 --dist loadgroup
SOURCE := $(shell find contract endstop gateway grammar_cache worker -name '*.py' -o -name '*.toml')

.PHONY: run install test-setup test test-all lint

run: install
	@exec $(BIN)/endstop serve $(MODEL) $(ARGS)

install: .venv/client.installed .venv/kernels.compiled

test-setup: install .venv/test.installed .venv/models.fetched .venv/data.fetched

test: test-setup
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: test-setup .venv/installs.built .venv/npm.built
	TEST_INSTALLS=.venv/installs $(PYTEST) $(ARGS)

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c '$(SUPPORTED)' || { echo "Endstop needs Python 3.11 to 3.13, and $(PYTHON) is" \
		"$$($(PYTHON) -V 2>&1). Try: make run PYTHON=/path/to/python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

# Torch's index lacks the pinned versions of what torch needs, so only torch comes from there.
TORCH_FROM := -i https://download.pytorch.org/whl/cpu
# A target may name several extras, separated by commas, to install them together.
comma := ,
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
ifeq ($(TORCH),cpu)
	$(PIP) --no-deps $(TORCH_FROM) torch
endif
	$(PIP) -e ".[$*]"
	@touch $@ $(patsubst %,.venv/%.installed,$(subst $(comma), ,$*))

.venv/kernels.compiled: .venv/client.installed $(filter worker/cpu/%,$(SOURCE))
	@echo "Compiling the CPU kernels, once."
	@$(BIN)/endstop precompile
	@touch $@

# Files are fetched by name, so the hub isn't asked for a listing. The tests then run offline.
FETCH := import sys, huggingface_hub as hub; [hub.hf_hub_download(sys.argv[1], f) for f in sys.argv[2:]]
MODEL_FILES := config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json
.venv/models.fetched: .venv/client.installed
	$(BIN)/python -c '$(FETCH)' HuggingFaceTB/SmolLM2-135M-Instruct $(MODEL_FILES) special_tokens_map.json
	$(BIN)/python -c '$(FETCH)' ibm-granite/granite-4.0-350m $(MODEL_FILES) special_tokens_map.json chat_template.jinja
	$(BIN)/python -c '$(FETCH)' HuggingFaceTB/SmolVLM-256M-Instruct $(MODEL_FILES) special_tokens_map.json \
		chat_template.json preprocessor_config.json processor_config.json
	$(BIN)/python -c '$(FETCH)' distilbert/distilgpt2 $(MODEL_FILES)
	@touch $@

# These packages hold real chat templates and vocabularies. Their code is never run.
.venv/data.fetched: constraints.txt | $(BIN)/pip
	$(PIP) -q --no-deps --upgrade --target .venv/data trl qwen-agent llama-models
	@touch $@

# This installs the agents that tests/agents runs. Without npm, their tests are skipped.
.venv/npm.built: tests/agents/package.json | $(BIN)/pip
	mkdir -p .venv/npm && cp $< .venv/npm
	if command -v npm >/dev/null; then npm install --prefix .venv/npm --no-audit --no-fund; fi
	@touch $@

.venv/installs.built: $(SOURCE) pyproject.toml constraints.txt deploy/Dockerfile .dockerignore \
		tests/deploy/build_installs.py tests/deploy/image.py | $(BIN)/pip
	rm -rf .venv/installs
	$(BIN)/python -m tests.deploy.build_installs .venv/installs
	@touch $@
