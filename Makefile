PYTHON ?= python3
VENV ?= .venv
# The extra that brings JAX's GPU support: cuda12, cuda13, rocm, or empty for the CPU alone.
GPU ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. 'NR == 1 && $$1 + 0 > 0 { print ($$1 >= 580 ? "cuda13" : "cuda12") }')
# Further arguments for pip, such as "torch --group peers". Tests that need these skip without them.
WITH ?=
TESTS ?= tests

# Packages are installed without bytecode, and many tests start Python anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
# Named after what it holds, so that asking for something else installs again.
STAMP = $(VENV)/installed-$(1)-$(firstword $(shell echo '$(GPU) $(WITH)' | cksum))
SOURCES := pyproject.toml $(wildcard ffi/CMakeLists.txt ffi/*/*)

.PHONY: demo docs pictures test lint bench environment

demo: $(call STAMP,demo)
	$(BIN)/python examples/digits.py

docs: $(VENV)/site-tools
	$(BIN)/python -m mkdocs build --strict
	@echo 'Open build/site/index.html'

# The charts, and what the tutorial's code draws.
pictures: $(call STAMP,pictures)
	$(BIN)/python -m benchmarks.figures
	mkdir -p build/tutorial
	awk '/^```/ { is_code = /python/; next } is_code' docs/tutorial.md > build/tutorial/tutorial.py
	cd build/tutorial && $(abspath $(BIN))/python tutorial.py
	cp build/tutorial/*.png docs/images

test: $(call STAMP,test)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -q -m 'not slow' $(TESTS)

lint: $(call STAMP,test)
	.ci/lint $(BIN)

bench: $(call STAMP,test)
	$(BIN)/python -m benchmarks $(SUITES)

environment: $(call STAMP,test)

$(VENV)/installed-%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e '.$(if $(GPU),[$(GPU)])' --group $(firstword $(subst -, ,$*)) $(WITH)
	touch $@

# The site is built from the source's text, so it needs neither JAX nor the handler.
$(VENV)/site-tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile --group docs
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'
