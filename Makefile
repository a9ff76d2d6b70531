PYTHON ?= python3
STAGE ?= dev
BIN := $(CURDIR)/.venv/bin
CDK := PATH="$(BIN):$$PATH" npx cdk
NEED_NPM := command -v npm >/dev/null || { echo "Node.js is missing: install it from https://nodejs.org"; exit 1; }
SIMULATOR := tests/stacks/policies
DYNALITE := tests/dynalite
# Passed through the environment, so that no character in the path means anything to make or sh.
unexport CLAIM
export DEMO_CLAIM := $(value CLAIM)

.PHONY: demo quick test test-all simulator dynalite lint deploy simulate chaos bench

# Many container images forbid Python to keep bytecode. Each process would then compile it again.
demo quick: export PYTHONDONTWRITEBYTECODE :=

demo: .venv/.app
	@.venv/bin/claimcheck demo $${DEMO_CLAIM:+--claim "$$DEMO_CLAIM"}

quick: .venv/.dev
	.venv/bin/python -m pytest -n 2 --dist=worksteal -m "not slow and not scale" tests/library tests/assessment tests/released

test: .venv/.dev simulator
	.venv/bin/python -m pytest -n 3 --dist=loadgroup -m "not scale"

test-all: .venv/.dev simulator dynalite
	.venv/bin/python -m pytest -n 4 --dist=loadgroup

simulator: $(SIMULATOR)/node_modules

dynalite: $(DYNALITE)/node_modules

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

deploy: .venv/.app node_modules
	$(CDK) bootstrap -c stage=$(STAGE)
	$(CDK) deploy --all -c stage=$(STAGE)

simulate: .venv/.dev
ifeq ($(BREAK)$(SCENARIO),)
	.venv/bin/python -m simulation --scenario all
endif
	.venv/bin/python -m simulation $(if $(BREAK),--break $(BREAK)) $(if $(SCENARIO),--scenario $(SCENARIO))

chaos: .venv/.dev
	.venv/bin/python -m benchmarks.chaos

bench: .venv/.dev
	.venv/bin/python -m benchmarks

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=/path/to/it")'
	$(PYTHON) -m venv .venv

# The demo imports a small part of what is installed, so Python compiles that part as it goes.
.venv/.app: requirements.txt pyproject.toml | .venv/bin/pip
	@echo "Installing into .venv. The first time takes a little while."
	.venv/bin/python tools/install.py -r requirements.txt
	@touch $@

# The tests start hundreds of processes, so here all the bytecode is compiled in advance.
.venv/.dev: requirements-dev.txt .venv/.app
	.venv/bin/python tools/install.py --compile-bytecode -r requirements-dev.txt
	@touch $@

node_modules: package.json
	@$(NEED_NPM)
	npm install --no-package-lock --no-audit --no-fund
	@touch $@

$(SIMULATOR)/node_modules $(DYNALITE)/node_modules: %/node_modules: %/package-lock.json
	@$(NEED_NPM)
	cd $* && npm ci --ignore-scripts --no-audit --no-fund
	@touch $@
