FITS := import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))
PYTHON ?= $(or $(shell for candidate in python3 python3.14 python3.13 python3.12 python3.11 python; do $$candidate -c '$(FITS)' 2>/dev/null && echo $$candidate && break; done),$(error fedmdd needs Python 3.11 to 3.14. Install one, or name it as PYTHON=))
BASE := $(or $(FEDMDD_BASE_IMAGE),fedmdd-base)
BIN := .venv/bin
READY := .venv/.ready
# Many tests wait for other processes, so there is one more worker than a small machine has cores.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
COMPILE := $(BIN)/uv pip compile --quiet --python-version 3.11 --no-header --no-annotate

.PHONY: install demo weights test test-system lint acceptance images bench bench-scaling results pins

install: $(READY)

$(READY): requirements/dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements/dev.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --requirement requirements/dev.txt --editable .
	$(BIN)/python -m compileall -q fedmdd common client server deploy
	touch $@

demo: $(READY)
	$(BIN)/fedmdd demo

# Tests send traffic only to loopback, so the speech encoder's weights come first.
weights: $(READY)
	$(BIN)/fedmdd data fetch

test: weights
	$(PYTEST) tests/unit tests/integration

# Real processes, containers, the browser, installation, Flower's runtime and the real recordings.
test-system: weights
	$(PYTEST) tests/system

# All tests, with the long checks at full size. None may skip.
acceptance: images
	CI=true FEDMDD_FULL_SIZE=1 $(PYTEST) --timeout 7200

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For the tests that use Docker. Where no image can be pulled, the base is a stand-in made with debootstrap.
images: weights
	$(BIN)/fedmdd data fetch --out requirements/weights
	docker image inspect $(BASE) >/dev/null 2>&1 || deploy/stand-in-base.sh $(BASE)
	for role in server node; do docker build --force-rm --file deploy/Dockerfile --build-arg BASE=$(BASE) --build-arg ROLE=$$role --tag fedmdd-$$role:test . || exit; done

.venv-baselines/.ready: requirements/baselines.txt | $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-baselines
	$(BIN)/uv pip install --quiet --python .venv-baselines --compile-bytecode --no-deps --requirement $<
	touch $@

bench: $(READY) .venv-baselines/.ready
	PYTHONPATH=tests $(BIN)/python benchmarks/bench.py $(ONLY)

bench-scaling: $(READY)
	PYTHONPATH=tests $(BIN)/python benchmarks/scaling.py
	PYTHONPATH=tests $(BIN)/python benchmarks/commands.py
	PYTHONPATH=tests $(BIN)/python benchmarks/dashboard.py

results: $(READY)
	PYTHONPATH=tests $(BIN)/python benchmarks/results.py $(ONLY)

# dev.txt covers every supported Python version. The other files are for the images and the benchmarks.
pins:
	$(COMPILE) --universal pyproject.toml --group dev --output-file requirements/dev.txt
	$(COMPILE) --constraint requirements/dev.txt pyproject.toml --output-file requirements/node.txt
	$(COMPILE) --constraint requirements/dev.txt requirements/cuda.in --output-file requirements/cuda.txt
	$(COMPILE) --constraint requirements/dev.txt requirements/server.in --output-file requirements/server.txt
	grep ^flwr== requirements/dev.txt >> requirements/server.txt
	$(COMPILE) --override requirements/dev.txt requirements/baselines.in --output-file requirements/baselines.txt
