PYTHON ?= python3
BIN := .venv/bin
# Most tests wait for a timer or a peer, so more workers than cores pays.
WORKERS ?= 12
# Otherwise each worker would compile every test again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint faults sim bench soak tools clean

demo: .venv/installed
	$(BIN)/jumpd demo

test: lint tools
	$(BIN)/pytest -m crowd
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m "not slow and not crowd"

# Lint, and every test that starts no sshd.
quick: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not lab"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

faults: tools
	$(BIN)/python -m bench.faults
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m slow

sim: .venv/installed-dev
	$(BIN)/python -m tests.sim

bench: tools
	$(BIN)/python -m bench.speed

soak: tools
	$(BIN)/python -m bench.soak

tools: .venv/installed-dev
	$(BIN)/python -m tests.lab.tools

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jumpd needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed

clean:
	rm -rf .venv dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
