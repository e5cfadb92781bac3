PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Tests at a time. Each runs a job of about two ranks, and much of the time waits.
JOBS ?= $(shell echo $$(( $$(nproc) < 4 ? 2 : $$(nproc) / 2 )))
# Each of the many processes that tests and benchmarks start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# The tests of all that leans on torch's own behaviour.
CORE := tests/unit/test_torch_private.py tests/unit/test_settings.py tests/unit/checkpoint tests/unit/sharding \
	tests/unit/health/test_flops.py tests/unit/monitors/test_recorder.py tests/jobs/launcher tests/jobs/hangs \
	tests/jobs/cluster tests/jobs/in_place tests/jobs/gpu/test_cuda_build.py tests/nightly/checkpoint \
	tests/nightly/launcher/test_fork_server.py tests/nightly/in_place/test_recovery_in_place.py
TORCH ?= 2.11

.PHONY: demo test test-all nightly core-test gpu-test lint docs bench soak

demo: .venv/.demo
	$(BIN)/goodput demo

test: $(INSTALLED)
	$(BIN)/pytest -n $(JOBS) --dist worksteal tests/unit tests/simulator

# Real jobs wait more, for heartbeats and timeouts, so more of them run at a time.
REAL_JOBS := $(BIN)/pytest -n $$(( $(JOBS) * 3 / 2 )) --dist worksteal
test-all: test .venv/.stacks
	$(REAL_JOBS) tests/platforms tests/jobs

nightly: .venv/.stacks .venv/.extras .venv/.llama
	$(REAL_JOBS) tests/nightly

core-test:
	$(PYTHON) -m venv .venv-$(TORCH)
	.venv-$(TORCH)/bin/pip install --quiet "torch==$(TORCH).*" --editable ".[dev]"
	.venv-$(TORCH)/bin/pytest -n $(JOBS) --dist worksteal $(CORE)

# In a training image's own Python, since it needs no more than goodput itself does, and pytest.
gpu-test:
	$(PYTHON) -m benchmarks.gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/mkdocs build

bench: .venv/.stacks
	$(BIN)/python -m benchmarks

soak: $(INSTALLED)
	SEEDS=10000 $(BIN)/pytest -n auto --dist worksteal tests/simulator/test_seeds.py tests/simulator/test_topology.py
	MINUTES=60 $(BIN)/pytest -s tests/nightly/hangs/test_healthy_soak.py
	FAULTS_IN_PLACE=200 FAULTS_WITH_STANDBYS=200 $(BIN)/pytest -s tests/nightly/in_place -k many_mixed
	FAULTS=500 KILLS=200 $(BIN)/pytest -s tests/nightly/drill/test_soak.py tests/nightly/checkpoint/test_kills_in_saves.py
	MODE=in-place FAULTS=100 $(BIN)/pytest -s tests/nightly/drill/test_soak.py
	MODE=bucket FAULTS=100 $(BIN)/pytest -s tests/nightly/drill/test_soak.py

# Packages that would change how the others behave, or that pin other versions, each get a folder of their own.
EXTRA := $(BIN)/pip install --quiet --upgrade --target .venv/extras
.venv/.stacks: $(INSTALLED)
	$(EXTRA)/megatron --no-deps --ignore-requires-python "megatron-core==0.21.*" einops omegaconf "antlr4-python3-runtime==4.9.*"
	$(EXTRA)/torchtitan --no-deps "torchtitan==0.5.*" grain==0.2.18 renderers==0.1.12 spmd_types==0.3.1 torch_remat==0.2.2 \
		torch_checkpointing==0.1.1 "prime-pydantic-config>=0.3.0.dev83" openai-harmony einops pillow absl-py cloudpickle etils portpicker \
		array_record importlib_resources httpx httpcore
	$(EXTRA)/torchtitan openai tiktoken
	$(EXTRA)/olmo-core --no-deps "ai2-olmo-core==3.0.*" cached-path dataclass-extensions importlib_resources bettermap
	$(EXTRA)/olmo-core google-cloud-storage
	$(EXTRA)/verl --no-deps verl==0.9.1 "TransferQueue==0.1.11" tensordict==0.10.0 transformers==5.8.0 "huggingface-hub<2" "tokenizers<0.23" \
		"kernels<0.13" httpcore httpx codetiming hydra-core omegaconf "antlr4-python3-runtime==4.9.*" pylatexenc cachetools pillow einops pyzmq \
		cloudpickle orjson pyvers importlib_metadata zipp uvicorn fastapi starlette annotated-doc opentelemetry-api
	touch $@

.venv/.extras: $(INSTALLED)
	$(EXTRA)/deepspeed --no-deps --no-build-isolation "deepspeed==0.20.*" einops hjson msgpack ninja py-cpuinfo
	$(EXTRA)/transformers-5.8 --no-deps transformers==5.8.0 "huggingface-hub<2" "tokenizers<0.23" "kernels<0.13" httpcore httpx
	$(EXTRA)/bitsandbytes --no-deps "bitsandbytes==0.51.*"
	$(EXTRA)/fine-tuning --no-deps llamafactory==0.9.5 ms-swift==4.6.0 transformers==5.8.0 "huggingface-hub<2" "tokenizers<0.23" \
		"kernels<0.13" httpcore httpx accelerate==1.11.0 datasets==4.8.4 peft==0.18.1 trl==0.24.0 "tyro<0.9" shtab docstring_parser \
		"av<=16" einops fire termcolor omegaconf "antlr4-python3-runtime==4.9.*" sentencepiece tiktoken scipy addict attrdict binpacking \
		dacite json-repair "modelscope<1.36" simplejson sortedcontainers zstandard nltk rouge pillow
	$(EXTRA)/rllib --no-deps gymnasium farama-notifications cloudpickle dm_tree wrapt lz4 ormsgpack scipy tensorboardX
	$(EXTRA)/loggers "mlflow-skinny==3.19.*" "wandb==0.32.*"
	touch $@

# A real inference server, and what writes a model for it. It needs micromamba.
.venv/.llama: $(INSTALLED)
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/extras/llama --channel conda-forge "llama.cpp=9222=cpu*"
	$(EXTRA)/gguf --no-deps "gguf==0.19.*"
	touch $@

.venv/.demo: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
