PYTHON ?= python3
MODEL ?= $(QUICK_START)
ARGS ?=

QUICK_START := HuggingFaceTB/SmolVLM-256M-Instruct
BIN := .venv/bin
INSTALL := $(BIN)/pip install
SOURCES := pyproject.toml setup.py $(wildcard mmserve/kernels/csrc/*)

# SmolVLM splits a picture into up to 17 tiles, which takes 10 to 30 seconds on a small CPU.
ifeq ($(MODEL),$(QUICK_START))
ONE_TILE := --mm-processor-kwargs '{"do_image_splitting": false}'
endif

.PHONY: serve test lint benchmark install

serve: install
	$(if $(ONE_TILE),@echo 'Using one tile for each picture. For full detail: make serve ONE_TILE=')
	$(BIN)/mmserve serve $(MODEL) $(ONE_TILE) $(ARGS)

# The tests start many processes, so bytecode caching is turned on. Reordering is off because
# xdist would run the files with a few long tests last, on one core. The tunable has malloc ask for
# transparent huge pages, which saves page faults and speeds up Triton's compiler.
test: install
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
		$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict mmserve api
	$(BIN)/python scripts/check_layers.py

benchmark: install
	$(BIN)/python scripts/compare.py --serve none auto --transformers --rounds 3 \
		--workloads text busy-core picture first-token 32-streams $(ARGS)

install: .venv/installed

.venv/installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@
