PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadscope
# The benchmarks take their text from these, if they are set: make bench TEXT=shakespeare.txt CONVERSATIONS=gsm8k.jsonl
BENCH := $(BIN)/python -m tools.bench $(if $(TEXT),--text "$(TEXT)") $(if $(CONVERSATIONS),--conversations "$(CONVERSATIONS)")
CORE_TESTS := tests/model tests/kernels tests/parallel tests/checkpoint tests/training tests/launch/test_cluster.py

# The tests start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint test test-all test-floor test-gpu test-slurm soak bench bench-gpu gpu-report

demo: .venv/core
	$(BIN)/python -m tools.demo

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)

test-all: lint test-floor .venv/all
	$(PYTEST) -m "not gpu and not slurm"

# The core on the oldest torch that we accept. That is a CUDA build of several gigabytes.
test-floor: .venv-floor/ready
	.venv-floor/bin/pytest -q -n auto --maxprocesses 8 --dist loadscope $(CORE_TESTS)

test-gpu: .venv/dev
	$(BIN)/pytest -q -rs -m gpu

# It starts a SLURM of its own on loopback, and skips if slurmctld, slurmd and munged are not installed.
test-slurm: .venv/dev
	$(BIN)/pytest -q -rs -m slurm tests/slurm

soak: .venv/core
	$(BIN)/python -m tools.soak --faults 100

bench: .venv/dev .venv-peers/ready
	$(BENCH) $(SUITES)

bench-gpu: .venv/dev .venv-peers/ready
	$(BENCH) gpu

# Peers that can't be installed cost the report only their own figures. QUICK=1 rehearses it at tiny sizes, on a CPU too.
gpu-report: .venv/core
	-$(MAKE) .venv-peers/ready
	$(BIN)/python -m tools.gpu_report $(if $(QUICK),--quick)

.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/dev: .venv/core
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

.venv/all: .venv/dev
	$(BIN)/pip install -q -c constraints.txt -e ".[test-all]"
	touch $@

.venv-floor/ready: pyproject.toml
	$(PYTHON) -m venv .venv-floor
	.venv-floor/bin/pip install -q "torch==2.11.*" -e ".[dev]"
	touch $@

.venv-peers/ready: tools/bench/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q -c constraints.txt -r tools/bench/peers.txt
	.venv-peers/bin/pip install -q --no-deps litgpt  # its pins would hold transformers back
	touch $@
