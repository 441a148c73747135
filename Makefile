# Each target sets up what it needs in .venv. It takes only Python 3.11 to 3.14, and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Passed on to the command: make run ARGS="--listen 127.0.0.1:6000", make test ARGS="-k watch".
ARGS ?=
# The tests that `make test` runs. Those marked "install" download packages, and those marked
# "bench" try the benchmarks. MARKS= adds both, as CI does.
MARKS ?= not install and not bench
# Where `make stubs` writes.
STUBS_OUT ?= .

export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: faults help run test bench lint format stubs docs release fresh clean
.DELETE_ON_ERROR:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1|\2/p' Makefile | awk -F'|' '{printf "%-14s %s\n", $$1, $$2}'

run: $(VENV)/.runtime ## Serve on 127.0.0.1:50051, with the state in schedsvc.db
	exec $(BIN)/schedsvc serve $(ARGS)

# Tests start many servers, and each starts twice as fast from cached bytecode.
test faults: export PYTHONDONTWRITEBYTECODE =

test: $(VENV)/.test ## Run the tests
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m "$(MARKS)" $(ARGS)

bench: $(VENV)/.dev ## Measure beside kube-scheduler and Nomad; ARGS=--help lists the benchmarks
	$(BIN)/python -m schedsvc_tools.bench $(ARGS)

faults: $(VENV)/.test ## Run the long fault suite, the churn and 10,000 simulated faults (half an hour)
	FAULTS_LONG=1 $(BIN)/python -m pytest tests/faults --capture=no --timeout=3600 $(ARGS)

lint: $(VENV)/.dev ## Check style, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev ## Mend what ruff can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

stubs: $(VENV)/.dev ## Generate schedsvc/v1 from the protos
	$(BIN)/python -m grpc_tools.protoc -I protos --python_out=$(STUBS_OUT) --grpc_python_out=$(STUBS_OUT) \
		--mypy_out=quiet:$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) protos/schedsvc/v1/*.proto

docs: $(VENV)/.dev ## Generate docs/api.md from the protos
	$(BIN)/python protos/reference.py docs/api.md

release: ## Record the contract that later releases must keep; needs buf
	buf build protos --exclude-source-info --output protos/released.binpb

fresh: $(VENV)/.dev ## Check that the stubs and docs/api.md match the protos
	@set -e; out=$$(mktemp -d); trap 'rm -r "$$out"' EXIT; \
	$(MAKE) -s stubs STUBS_OUT="$$out"; \
	diff -r -x __init__.py -x __pycache__ schedsvc/v1 "$$out/schedsvc/v1" || { echo "Run: make stubs"; exit 1; }; \
	$(BIN)/python protos/reference.py "$$out/api.md"; \
	diff docs/api.md "$$out/api.md" || { echo "Run: make docs"; exit 1; }

clean: ## Remove the environment and the caches, but no store
	rm -rf .venv .tools .hypothesis .*_cache dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "Python 3.11 to 3.14 is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# Tests import a small part of what they install, and that is compiled as they go.
$(VENV)/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[test]'
	@touch $@ $(VENV)/.runtime

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ $(VENV)/.test $(VENV)/.runtime
