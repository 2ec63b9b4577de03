PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find hbcore -name '*.pyx' -o -name '*.pxd')

.PHONY: demo test calibrate lint bench clean

demo: $(VENV)/.built
	$(BIN)/python examples/sleepstudy.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --dist loadfile

calibrate: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --dist loadfile -m slow

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(NATIVE) $(shell find tests -name '*.pyx')
	$(BIN)/mypy

bench: $(VENV)/.test
	$(BIN)/python -m bench --quick

clean:
	rm -rf $(VENV) build hbcore.egg-info
	find hbcore \( -name '*.c' -o -name '*.so' \) -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip

$(VENV)/.built: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Installs one extra without compiling the package again.
$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.built
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@
