PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STORE ?= model_store
FOLDERS := common envelopes batching runtime handlers archives scoring server cli
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
BACKGROUND_PYTEST := nice $(BIN)/pytest -p no:cacheprovider
PACK := $(BIN)/v2serve pack --force --model-store $(STORE)
EXAMPLES := $(STORE)/iris.mar $(STORE)/sentiment.mar $(STORE)/embed.mar

.PHONY: help run run-torchserve examples test quick lint install proto docs bench bench-path bench-sessions bench-predictions bench-generation bench-costs bench-ready bench-rerank bench-decode bench-scoring bench-pipelines bench-memory bench-budget bench-onnx gpu-check gpu-kit soak

run: examples ## Pack the example models and serve them
	exec $(BIN)/v2serve start --model-store $(STORE) $(ARGS)

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-18s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

run-torchserve: examples ## Serve them on plain TorchServe
	mkdir -p build/torchserve
	TEMP=$(abspath build/torchserve) TMPDIR=$(abspath build/torchserve) $(BIN)/torchserve --foreground --ncs \
		--ts-config $(or $(TS_CONFIG),config.properties) --log-config server/pool/java/log4j2.xml --model-store $(STORE)

examples: $(EXAMPLES) ## Pack the example models into the store

$(STORE)/iris.mar: $(wildcard examples/iris/*.py) | $(VENV)/.serving
	$(BIN)/python examples/iris/export.py $(STORE)/.build/iris.pt2
	$(PACK) iris --handler examples/iris/handler.py --model $(STORE)/.build/iris.pt2
	rm -r $(STORE)/.build

$(STORE)/sentiment.mar: examples/sentiment/handler.py | $(VENV)/.serving
	$(PACK) sentiment --handler $< --model distilbert/distilbert-base-uncased-finetuned-sst-2-english

$(STORE)/embed.mar: | $(VENV)/.serving
	$(PACK) embed --handler embedding --model sentence-transformers/all-MiniLM-L6-v2

# The tests run in three lanes at once, so that no core is idle. tests/server waits for much of its time, and some of it
# depends on quick replies, so the others run at a lower priority.
# OpenMP's threads must not spin while they share the cores.
test: export OMP_WAIT_POLICY = PASSIVE
test: install ## Run all the tests, or those in ARGS
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	mkdir -p build
	$(BACKGROUND_PYTEST) tests/handlers >build/handler-tests.log 2>&1 & handlers=$$!; \
		$(BACKGROUND_PYTEST) --ignore tests/server --ignore tests/handlers >build/other-tests.log 2>&1 & others=$$!; \
		$(BIN)/pytest tests/server; status=$$?; \
		for lane in $$handlers $$others; do wait $$lane || status=1; done; \
		cat build/handler-tests.log build/other-tests.log; exit $$status
endif

quick: install ## Run the tests that need no server or download
	$(BIN)/pytest -m "not slow" $(ARGS)

lint: install ## Check the style, the types and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types/v2serve
	for folder in $(FOLDERS); do ln -sfn ../../../$$folder build/types/v2serve/$$folder; done
	for file in python_api/*.py; do ln -sfn ../../../$$file build/types/v2serve/; done
	$(BIN)/mypy
	PYTHONPATH=build/types $(BIN)/lint-imports

install: $(VENV)/.developing ## Install everything that development needs

$(VENV)/.serving: pyproject.toml setup.py constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --editable '.[transformers,image]'
	touch $@

$(VENV)/.developing: $(VENV)/.serving
	$(PIP_INSTALL) --editable '.[transformers,image,onnx,speech,otel,plot,score,ray,dev]'
	touch $@

proto: install ## Compile the .proto files
	$(BIN)/python -m grpc_tools.protoc -Ienvelopes/codecs --descriptor_set_out=envelopes/codecs/inference.desc inference.proto torchserve.proto

docs: install ## Write the pages that are generated from the code
	$(BIN)/python -m v2serve.server.config.reference >docs/torchserve-settings.md
	$(BIN)/python -m v2serve.cli.reference >docs/commands.md

bench: install ## Compare with other servers; with no ARGS, also run the other benchmarks
	$(BIN)/python -m benchmarks.compare $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.path)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.predictions)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.generation)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.rerank)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.costs)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.ready)

bench-generation: install ## Compare text generation with llama.cpp
	$(BIN)/python -m benchmarks.generation $(ARGS)

bench-predictions: install ## Compare a stock archive with TorchServe
	$(BIN)/python -m benchmarks.predictions $(ARGS)

bench-costs: install ## Measure what keys, TLS and the access log cost
	$(BIN)/python -m benchmarks.costs $(ARGS)

bench-path: install ## Measure the data path with next to no model
	$(BIN)/python -m benchmarks.path $(ARGS)

bench-ready: install ## Measure the time to the first answer
	$(BIN)/python -m benchmarks.ready $(ARGS)

bench-rerank: install ## Compare reranking with Triton
	$(BIN)/python -m benchmarks.rerank $(ARGS)

bench-decode: install ## Compare JSON decoding with TorchServe's
	$(BIN)/python -m benchmarks.decode

bench-sessions: install ## Measure what sessions cost
	$(BIN)/python -m benchmarks.sessions $(ARGS)

bench-scoring: install ## Measure v2serve score
	$(BIN)/python -m benchmarks.scoring $(ARGS)

bench-pipelines: install ## Compare a chain of models with Triton and TorchServe
	$(BIN)/python -m benchmarks.pipelines $(ARGS)

bench-memory: install ## Measure what more models and workers take
	$(BIN)/python -m benchmarks.memory $(ARGS)

bench-budget: install ## Call a hundred models that do not fit together
	$(BIN)/python -m benchmarks.budget $(ARGS)

bench-onnx: install ## Compare with ONNX Runtime called directly
	$(BIN)/python -m benchmarks.onnx_runtime $(ARGS)

# A machine that has torch and transformers may have no network: its own Python is used, and nothing is installed.
MACHINE_PYTHON = $(if $(wildcard $(VENV)/.developing),,$(shell $(PYTHON) -c 'import sys, importlib.util as u; \
	print(sys.executable if u.find_spec("torch") and u.find_spec("transformers") else "")'))

gpu-check: ## Run the GPU tests and benchmarks
	$(if $(MACHINE_PYTHON),,$(MAKE) install)
	$(or $(MACHINE_PYTHON),$(BIN)/python) -m benchmarks.gpu $(ARGS)

gpu-kit: ## Gather what gpu-check needs on a machine with no network
	$(PYTHON) -m benchmarks.gpu.kit $(ARGS)

soak: install ## Send good and bad requests while workers are killed
	$(BIN)/python -m benchmarks.soak $(ARGS)
