PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.has-plot
	$(BIN)/python examples/train_lm.py

test: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

# mypy cannot follow the package-dir mapping, so it reads a copy laid out as an install is.
lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typecheck && mkdir -p build/typecheck
	cp -R float8_scalar build/typecheck/
	cp -R ops passes integrations build/typecheck/float8_scalar/
	cd build/typecheck && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache float8_scalar

$(VENV)/.has-torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet torch==$(TORCH)
	touch $@

$(VENV)/.has-%: $(VENV)/.has-torch pyproject.toml $(wildcard setup.py float8_scalar/kernels/csrc/*)
	$(BIN)/python -m pip install --quiet torch==$(TORCH) --editable ".[$*]"
	touch $@
