PYTHON ?= python3
BIN := .venv/bin
# Two marks: the package alone, and the package with every development tool.
RUNNABLE := .venv/.runnable
READY := .venv/.installed

.PHONY: install quickstart test test-quick lint format docs notebooks check-release bench bench-recipes test-gpu bench-gpu

install: $(READY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(RUNNABLE): setup.cfg pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(READY): setup.cfg pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ $(RUNNABLE)

quickstart: $(RUNNABLE)
	@$(BIN)/ssl-framework fit -c quickstart

test: $(READY)
	$(BIN)/python -m compileall -q ssl_framework  # once, rather than in each process that a test starts
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-quick: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(READY)
	$(BIN)/mkdocs build --strict

notebooks: $(READY)
	$(BIN)/python scripts/run_notebooks.py

check-release: $(READY)
	scripts/check_release.sh

# DATA is CIFAR-10 by name, or a folder with train/ and test/. PHOTOS is a folder of full-size photos.
DATA ?= cifar10
bench: $(READY)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks.speed --data "$(DATA)" $(if $(PHOTOS),--photos "$(PHOTOS)")

bench-recipes: $(READY)
	$(BIN)/python benchmarks/cpu_recipes.py --data "$(DATA)"

REQUIRE_GPU = @$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'There is no CUDA device here.')"
test-gpu: $(READY)
	$(REQUIRE_GPU)
	$(BIN)/pytest --numprocesses 8 -m gpu -rs

bench-gpu: $(READY)
	$(REQUIRE_GPU)
	$(BIN)/python -m benchmarks.gpu --data "$(DATA)" $(if $(PHOTOS),--photos "$(PHOTOS)") $(if $(PARTS),--parts $(PARTS))
