PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN = $(VENV)/bin
# The versions of all but torch, so that no other library's release changes a result.
CONSTRAINTS ?= constraints.txt

.PHONY: demo docs test lint lock test-versions test-install

demo: $(VENV)/.has-plot
	$(BIN)/python examples/train_lm.py

test: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

# -E reads every page again, since a cached page would not repeat its warnings.
docs: $(VENV)/.has-docs
	$(BIN)/python -m sphinx -q -E -W --keep-going -c docs -d build/doctrees . build/docs

# Each torch, with the newest release of every other library.
test-versions:
	for torch in 2.11.0 2.13.0 2.16.0; do \
		rm -rf .venv-newest && $(MAKE) test TORCH=$$torch VENV=.venv-newest CONSTRAINTS= || exit; \
	done

lock:
	rm -rf .venv-newest
	$(MAKE) VENV=.venv-newest CONSTRAINTS= $(addprefix .venv-newest/.has-,test lint docs)
	.venv-newest/bin/python -m pip freeze --all --exclude-editable --exclude pip --exclude torch \
		> constraints.txt

test-install: $(VENV)/.has-torch
	PYTHON=$(abspath $(BIN))/python tests/install.sh

# Installs vLLM's Python code (0.6 GB), whose loader and models then read our exports on the CPU.
.PHONY: test-readers
test-readers: $(VENV)/.has-test $(VENV)/vllm/.installed
	VLLM_TARGET=$(abspath $(VENV))/vllm OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q tests/readers/check_exports.py

$(VENV)/vllm/.installed: tests/readers/install.sh | $(VENV)/.has-torch
	tests/readers/install.sh $(BIN)/python $(@D)
	touch $@

.PHONY: fuzz fuzz-floats fuzz-fusion fuzz-tensors
fuzz: fuzz-floats fuzz-fusion fuzz-tensors

fuzz-fusion: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz.fusion --programs 2000
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz.fusion --programs 200 --backend aot_eager --seed 100000

fuzz-tensors: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz.tensors --programs 5000 --backend aot_eager
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz.tensors --programs 300 --backend inductor --seed 100000

fuzz-floats: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz.floats --programs 5000 --backend aot_eager
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz.floats --programs 300 --backend inductor

# mypy cannot follow the package-dir mapping, so it reads a copy laid out as an install is.
lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typecheck && mkdir -p build/typecheck
	cp -R float8_scalar build/typecheck/
	cp -R ops passes integrations build/typecheck/float8_scalar/
	cd build/typecheck && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache float8_scalar

.PHONY: hooks
hooks: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/pre-commit install

.PHONY: test-gpu bench-gpu bench-traffic bench-instructions test-cuda-build test-asan

# These two use the torch that $(PYTHON) has, since a GPU machine brings its own. Each goes on after
# a failure, and reports what it has within 8 minutes.
test-gpu:
	OMP_NUM_THREADS=1 timeout -s INT 470 $(PYTHON) -m pytest tests/gpu --device cuda -n 8 -rfE --durations 5

bench-gpu:
	$(PYTHON) -m benchmarks.gpu

# Needs no GPU, but downloads a CUDA build of torch (several GB) for its Triton.
CUDA_TORCH ?= 2.14.1
CUDA_VENV = .venv-$(CUDA_TORCH)
CUDA_CHECKS = OMP_NUM_THREADS=1 $(CUDA_VENV)/bin/python -m pytest
test-cuda-build: $(CUDA_VENV)/.ready-for-cuda-checks
	$(CUDA_CHECKS) tests/kernels/cuda_build/check_compile.py tests/kernels/cuda_build/check_fake_cuda.py
	$(CUDA_CHECKS) tests/kernels/cuda_build/check_inductor.py tests/kernels/cuda_build/check_launching.py
	$(CUDA_CHECKS) tests/kernels/cuda_build/check_instructions.py
	TRITON_INTERPRET=1 $(CUDA_CHECKS) tests/kernels/cuda_build/check_interpreter*.py

# Inductor's schedule differs between versions. The manual's figures are for this one.
TRAFFIC_TORCH ?= 2.11.0
bench-traffic: .venv-$(TRAFFIC_TORCH)/.ready-for-cuda-checks
	.venv-$(TRAFFIC_TORCH)/bin/python -m benchmarks.traffic

bench-instructions: .venv-$(TRAFFIC_TORCH)/.ready-for-cuda-checks
	.venv-$(TRAFFIC_TORCH)/bin/python -m benchmarks.instructions

.venv-%/.ready-for-cuda-checks:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==$* pytest ml_dtypes torchao transformers
	touch $@

# Runs the CPU kernels' tests on a sanitized build, in a copy so that the usual build stays.
test-asan: $(VENV)/.has-test
	rm -rf build/asan && mkdir -p build/asan
	cp -R float8_scalar ops passes integrations tests pyproject.toml build/asan/
	$(CC) -shared -fPIC -O1 -g -ffp-contract=off -fsanitize=address,undefined -fno-sanitize-recover=all \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		float8_scalar/kernels/csrc/*.c -lm -o build/asan/float8_scalar/kernels/cpu/_native.abi3.so
	cd build/asan && ASAN_OPTIONS=detect_leaks=0 OMP_NUM_THREADS=1 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest -q --capture=sys tests/kernels/test_casts.py tests/kernels/test_products.py \
		tests/optim -k 'not compiled'

$(VENV)/.has-torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet torch==$(TORCH)
	touch $@

$(VENV)/.has-%: $(VENV)/.has-torch pyproject.toml $(CONSTRAINTS) $(wildcard setup.py float8_scalar/kernels/csrc/*)
	$(BIN)/python -m pip install --quiet torch==$(TORCH) $(addprefix -c ,$(CONSTRAINTS)) --editable ".[$*]"
	touch $@
