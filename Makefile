# Every target sets up what it needs in .venv. DATA=<folder> is a local copy of its dataset; the default is the hub's.
PYTHON ?= python3
BIN := .venv/bin
DATA_FLAG := $(if $(DATA),--data "$(DATA)")
# With these, glibc keeps freed memory for the next tensor, which makes training on a CPU faster.
KEEP_MEMORY := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=68719476736

.PHONY: install demo demo-online imdb test test-slow test-gpu test-tpu test-install test-clients sweep-models sweep-templates sweep-tests same-numbers lint rehearse gpu-kit bench bench-gpu bench-rehearsal bench-losses bench-online bench-precision bench-long

install: .venv/core

.venv/core: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/imdb: .venv/core pyproject.toml
	$(BIN)/pip install -q -e ".[adapters,plots]"
	touch $@

.venv/dev: .venv/core pyproject.toml
	$(BIN)/pip install -q -e ".[adapters,judge,plots,dev]"
	touch $@

.venv/bench: .venv/dev
	$(BIN)/pip install -q -e ".[bench]"
	touch $@

# Other people's programs get an environment of their own, without this package. docs/serving.md has these versions too.
.venv/clients/installed: requirements.txt Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -c requirements.txt torch transformers peft==0.22.0 lm-eval==0.4.13 gguf==0.19.0 sentencepiece==0.2.3
	touch $@

demo: .venv/core
	$(KEEP_MEMORY) $(BIN)/python examples/demo.py

demo-online: .venv/core
	$(KEEP_MEMORY) $(BIN)/python examples/largest_digit.py

# SCALE=paper is the paper's size, for a GPU.
imdb: .venv/imdb
	$(KEEP_MEMORY) $(BIN)/python examples/imdb/run.py --scale $(or $(SCALE),small) $(DATA_FLAG)

test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal --ignore tests/rehearsal

test-slow: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow --ignore tests/rehearsal --ignore tests/test_install.py --ignore tests/test_clients.py

# On a GPU node without network, add KIT=gpu-kit to test-gpu and bench-gpu: they then use the node's own Python.
GPU_PYTHON := $(if $(KIT),PYTHONPATH="$(abspath $(KIT))" HF_HUB_OFFLINE=1 $(PYTHON),$(BIN)/python)

# What such a node usually lacks. All of it is pure Python, so it can be fetched on any machine.
gpu-kit:
	$(PYTHON) -m pip install -q --no-deps --no-compile --upgrade --target gpu-kit -c requirements.txt \
		hydra-core omegaconf antlr4-python3-runtime==4.9.3 beautifulsoup4 soupsieve==4.1.6

test-gpu: $(if $(KIT),,.venv/dev)
	$(GPU_PYTHON) -m pytest -q -rs -m gpu tests/model/test_gpu.py $(ARGS)

# On one TPU host, with torch_tpu installed in .venv. pytest's own process must leave the chips to its workers.
test-tpu: .venv/dev
	variables=$$($(BIN)/python -m torch.tpu.distributed) && eval "$$(echo "$$variables" | sed 's/^/export /')" && \
		TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(BIN)/pytest -q -rs -m tpu tests/model/test_tpu.py $(ARGS)

rehearse: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal tests/rehearsal

test-install: .venv/dev
	$(BIN)/pytest -q -m slow tests/test_install.py

# Runs the commands in docs/serving.md. It looks for llama.cpp first, so that a missing one costs no install.
test-clients:
	@for program in convert_hf_to_gguf.py llama-completion llama-server; do command -v $$program >/dev/null || { \
		echo "llama.cpp's $$program is not on PATH. docs/serving.md says how to install it." >&2; exit 1; }; done
	@$(MAKE) --no-print-directory -s .venv/dev .venv/clients/installed
	PATH="$(CURDIR)/.venv/clients/bin:$$PATH" $(BIN)/pytest -q -m slow tests/test_clients.py $(ARGS)

# Every architecture in the installed transformers, and every chat template in the installed TRL. ARGS names a few.
sweep-models: .venv/dev
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m sweeps.architectures $(ARGS)

sweep-templates: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m sweeps.templates $(ARGS)

# Every loss on every layout, and more seeds of the injected faults.
sweep-tests: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m sweep $(ARGS)

# Whether a refactoring left every loss and weight as it is at COMMIT, bit for bit.
same-numbers: .venv/dev
	$(BIN)/python tests/same_numbers.py $(or $(COMMIT),HEAD)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=tests $(BIN)/mypy *.py leandpo examples benchmarks tests/rehearsal tests/sweeps --exclude 'test_.*'

# LIST_DATA=<file> is a local copy of Stack Exchange.
# ARGS="--parts lists" runs one part.
bench: .venv/bench
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.speed $(DATA_FLAG) $(if $(LIST_DATA),--list-data "$(LIST_DATA)") $(ARGS)

# ARGS takes train.py's options, such as ARGS="trainer=BasicTrainer compile=true".
bench-gpu: $(if $(KIT),,.venv/core)
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# Modelled time and memory at full size. ARGS takes one command's options, such as ARGS=experiment=pythia28_dpo.
bench-rehearsal: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m rehearsal $(DATA_FLAG) $(ARGS)

bench-losses: .venv/bench
	$(BIN)/python -m benchmarks.trl_losses
	$(BIN)/python -m benchmarks.trl_training
	$(BIN)/python -m benchmarks.trl_online

bench-online: .venv/bench
	$(KEEP_MEMORY) $(BIN)/python -m benchmarks.online $(DATA_FLAG) $(ARGS)

# ARGS takes train.py's options, such as ARGS=trainer=BasicTrainer.
bench-precision: .venv/core
	$(BIN)/python -m benchmarks.precision $(DATA_FLAG) $(ARGS)

# The variable makes glibc hand freed memory back, so that the peak counts live tensors.
bench-long: .venv/core
	MALLOC_MMAP_THRESHOLD_=65536 $(BIN)/python -m benchmarks.long_rows $(ARGS)
