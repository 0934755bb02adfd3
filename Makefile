PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
# The stages call `python`, which must resolve to this virtual environment.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test test-unit lint

run: .venv/installed
	$(BIN)/pipeline starter
	$(BIN)/dvc repro
	@if [ -d data/starter-digits ]; then $(BIN)/pipeline score data/starter-digits --output scores.csv; fi
	@echo
	@echo "Outputs:"
	@echo "  artifacts/model.onnx    the exported model"
	@echo "  artifacts/report.html   the accuracy, training curves and errors; open it in a web browser"
	@echo "  mlflow.db               the MLflow store, unless MLFLOW_TRACKING_URI is set"
	@if [ -d data/starter-digits ]; then echo "  scores.csv              the predictions for the images in data/starter-digits"; fi
	@echo "Next steps:"
	@echo "  source .venv/bin/activate"
	@echo "  pipeline ui                                      open the MLflow UI"
	@echo "  pipeline score DIRECTORY --output mine.csv       score your own images"
	@echo "  dvc exp run -S data.source=datasets/mnist.yaml   train on all of MNIST"

test: .venv/installed-dev
	$(PYTEST)

test-unit: .venv/installed-dev
	$(PYTEST) -m "not integration"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' || \
		{ echo "Python 3.11 to 3.14 is required. Select it with: make run PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv. The first installation takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
