# Each target sets up what it needs in $(VENV). Only Python and make are assumed.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo lab test lint bench operators fuzz course matrix platforms frontend check-frontend

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@

demo: $(VENV)/has-demo
	$(BIN)/python examples/run_tour.py

# The root is the whole repository, since the lessons link to the source and the docs.
lab: $(VENV)/has-lab
	$(BIN)/jupyter lab --ServerApp.root_dir=. examples/tour.ipynb

test: $(VENV)/has-test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --dist loadfile $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-test
	$(BIN)/python -m benchmarks $(ARGS)

operators: $(VENV)/has-test
	$(BIN)/python -m tests.conformance.operators $(ARGS)

fuzz: $(VENV)/has-test
	$(BIN)/python -m tests.programs $(ARGS)

course: $(VENV)/has-test
	$(BIN)/python examples/run_course.py $(ARGS)

matrix: $(VENV)/has-matrix
	UV=$(BIN)/uv bash .ci/matrix $(ARGS)

platforms: $(VENV)/has-matrix
	UV=$(BIN)/uv TORCH="$(TORCH)" bash .ci/platforms $(ARGS)

frontend:
	cd extension && npm ci && npm run build

check-frontend:
	cd extension && npm ci && npm run check
