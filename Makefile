# `make run` and `make test` set up what they need in .venv. They need Python 3.11 or later.

PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: run test test-slow system-packages lint bench fuzz lock clean

run: $(VENV)/.runtime
	$(BIN)/presk serve $(MODEL) --chat --prompt "$(PROMPT)" --temperature 0 --tokens 200

# The two installations wait on the network, so they run side by side.
test:
	$(MAKE) --no-print-directory --jobs 2 system-packages lint
	$(BIN)/lit --succinct --verbose test/lit
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: system-packages $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m slow

system-packages:
	tools/system_packages.sh

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/lint_page.py
	$(BIN)/lint-imports --no-logo
	$(BIN)/pyright --pythonpath $(BIN)/python

# Compiles llama.cpp for this CPU the first time, which takes minutes and a C++ compiler.
bench: $(VENV)/.bench $(VENV)/.dev
	$(BIN)/python tools/race.py
	$(BIN)/python tools/race_encoder.py
	$(BIN)/python tools/race_vision.py
	$(BIN)/python tools/race_einsum.py --seed 82409
	$(BIN)/python tools/race_planner.py --seed 70994
	$(BIN)/python tools/race_budget.py
	$(BIN)/python tools/race_budget.py HuggingFaceTB/SmolLM2-135M-Instruct --minimize time --prompt 2048
	$(BIN)/python tools/race_http.py
	$(BIN)/python tools/race_encoder.py --budget 0.2
	$(BIN)/python tools/race_training.py
	$(BIN)/python tools/race_examples.py
	$(BIN)/python tools/long_decode.py
	$(BIN)/python tools/startup.py
	$(BIN)/python tools/bench_page.py

fuzz: $(VENV)/.fuzz
	$(BIN)/python tools/fuzz_readers.py

lock: $(VENV)/.dev $(VENV)/.bench $(VENV)/.fuzz
	$(BIN)/python tools/lock.py > $(VENV)/constraints.txt
	mv $(VENV)/constraints.txt constraints.txt

clean:
	rm -rf $(VENV) build *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	$(BIN)/python -m compileall -q presk
	touch $@

# The CPU build of PyTorch is enough, and much smaller: name its index in PIP_EXTRA_INDEX_URL.
$(VENV)/.dev $(VENV)/.bench $(VENV)/.fuzz: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	$(BIN)/python -m compileall -q presk
	touch $@
