.PHONY: demo test test-slow test-architectures test-oldest test-flash-attn test-install test-upstream kernels quality docs style fixup

PYTHON ?= python3
VENV ?= .venv
# The torch for development. On a GPU machine, name a CUDA build if this one is not: make test TORCH=torch
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin
PIP = $(BIN)/pip install --quiet
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 16
CHANGED = $(wildcard $(shell git diff --name-only HEAD -- '*.py'; git ls-files --others --exclude-standard -- '*.py'))

$(VENV)/installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(PIP) '$(TORCH)'
	$(PIP) --editable '.[dev]'
	touch $@

# Other releases of a dependency, each in a folder that goes first on PYTHONPATH.
# Trainer imports pandas, whose newest release refuses the oldest NumPy.
$(VENV)/oldest: | $(VENV)/installed
	$(PIP) --target $@ --no-deps transformers==5.17.0 huggingface_hub==1.33.0 httpx httpcore certifi \
		jinja2==3.1.0 numpy==2.0.0 psutil==6.0.0 rich==14.0.0 safetensors==0.8.0 typer==0.20.0 click==8.3.0 \
		pandas==2.3.3 pytz wrapt==1.17.0

$(VENV)/triton-%: | $(VENV)/installed
	$(PIP) --target $@ --no-deps 'triton==$*.*'

$(VENV)/flash-attn: | $(VENV)/installed
	$(PIP) einops ninja wheel
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(PIP) --target $@ --no-deps --no-build-isolation flash-attn==2.8.3.post2

demo: $(VENV)/installed
	$(BIN)/transformers-fa2 generate HuggingFaceTB/SmolLM2-135M-Instruct --max-new-tokens 24 \
		"Gravity is" "The three primary colours are" "To make a good cup of tea, you first need to"

test: $(VENV)/installed
	$(PYTEST)

test-slow: $(VENV)/installed
	RUN_SLOW=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 16

# Batches this small run under a mask unless a back end is named, so the sweep runs both ways.
# It tries inputs that some models reject, which on a GPU would end the process.
test-architectures: $(VENV)/installed
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m tests.architectures.sweep $(ARGS)
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m tests.architectures.sweep --backend torch $(ARGS)

# The kernels do not depend on transformers, so only one test of each model goes through the interpreter again.
test-oldest: $(VENV)/oldest
	PYTHONPATH=$< $(PYTEST) tests/models tests/integration tests/architectures tests/fp8 tests/cli/test_cli.py \
		tests/cli/test_quantize.py -k 'not on_triton or test_generate_with_lora'

# flash-attn's reference mode, which runs on a CPU, imports only under the older Triton.
test-flash-attn: $(VENV)/flash-attn $(VENV)/triton-3.6
	FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE FLASH_ATTENTION_TRITON_AMD_REF=1 PYTHONPATH=$<:$(word 2,$^) \
		$(PYTEST) -k _on_flash_attn

test-install: $(VENV)/installed
	$(BIN)/python utils/check_install.py '$(TORCH)'

test-upstream: $(VENV)/installed
	$(BIN)/python utils/upstream_tests.py -q $(ARGS)

kernels: $(VENV)/triton-3.6 $(VENV)/triton-3.9
	for triton in $^; do PYTHONPATH=$$triton $(BIN)/python utils/compile_kernels.py || exit; done

quality: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python utils/check_imports.py
	$(BIN)/python utils/check_docs.py

docs: $(VENV)/installed
	$(BIN)/python utils/draw_plots.py
	$(BIN)/python utils/check_docs.py --fix

style: $(VENV)/installed
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

fixup: $(VENV)/installed
	$(if $(CHANGED),$(BIN)/ruff format $(CHANGED) && $(BIN)/ruff check --fix $(CHANGED),@echo "No Python file has changed.")
