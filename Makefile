PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv-lowest/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# The tests load exported models with this older version too.
TRANSFORMERS_4 := transformers==4.51.3 'tokenizers<0.22' 'huggingface-hub<1'

.PHONY: demo test lint ui bench docs pins

demo: .venv/.base  ## Train and score the sample mixture.
	$(BIN)/mixtune

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

ui: .venv/.base  ## Open http://127.0.0.1:5000 once it is up.
	MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI= \
		$(BIN)/mlflow ui --workers 1 --backend-store-uri sqlite:///outputs/mlflow.db

bench: .venv/.dev  ## About an hour on 2 cores.
	for area in training tokenization mixing inference startup contention; do $(BIN)/python benchmarks/$$area.py || exit; done

docs: .venv/.base
	$(BIN)/python -m mixtune.config.reference > docs/config.md

pins: .venv/.dev  ## Record the versions in .venv, once the tests pass on them.
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

.venv/.base: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("mixtune needs Python 3.11 or later; set PYTHON=..." * (sys.version_info < (3, 11)) or None)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv; this takes a few minutes."
	$(INSTALL) $$(grep '^torch==' constraints.txt)
	$(INSTALL) --editable .
	touch $@

# DeepSpeed's build must see the installed torch, or it fetches one of its own.
.venv/.dev: .venv/.base
	$(INSTALL) --editable '.[aws,dev,joblib,optuna,ray,standin]' ninja wheel
	$(INSTALL) --no-build-isolation deepspeed
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/transformers-4 $(TRANSFORMERS_4)
	touch $@

# The lowest versions that are supported, and only the libraries that training from local files needs.
# Most of its 5 GB is never imported, so nothing is compiled ahead.
.venv-lowest/.installed: constraints-lowest.txt
	test -x $(LOWEST)/pip || $(PYTHON) -m venv .venv-lowest
	$(LOWEST)/pip install --quiet --no-compile --no-deps --requirement constraints-lowest.txt
	$(LOWEST)/pip install --quiet --no-deps --editable .
	touch $@
