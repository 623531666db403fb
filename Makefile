PYTHON ?= python3
BIN := .venv/bin
PARALLEL ?= --numprocesses 2 --dist worksteal

.PHONY: serve test quick lint gpu-check arm-check

# make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 8080"
serve: .venv/.serve
	$(BIN)/triolet serve $(ARGS)

test: .venv/.dev
	@bash .ci/install-programs
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest $(PARALLEL) $(ARGS)

quick: .venv/.dev
	$(BIN)/pytest $(PARALLEL) $(addprefix tests/runtime/,request output engine budget encoding) tests/system \
		tests/test_settings.py $(addprefix tests/http/routes/,test_requests.py test_streams.py) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Installs nothing, so that it works with no network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

arm-check: .venv/.dev
	bash .ci/arm-check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/.serve
