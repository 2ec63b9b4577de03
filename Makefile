PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find hbcore -name '*.pyx' -o -name '*.pxd')
# There is a worker on each core already, so more BLAS threads would only compete.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 VECLIB_MAXIMUM_THREADS=1
RUN_TESTS := -m pytest -q -n auto --dist loadfile
PYTEST := $(ONE_THREAD) $(abspath $(BIN))/python $(RUN_TESTS)
AARCH64 := $(abspath build/aarch64-python)

.PHONY: demo test calibrate test-checked test-sanitised test-clang test-aarch64 test-install test-lowest wheel \
	lint bench docs clean

demo: $(VENV)/.built
	$(BIN)/python examples/sleepstudy.py

test: $(VENV)/.built $(VENV)/.test
	$(PYTEST) $(ARGS)

calibrate: $(VENV)/.built $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

# Builds a copy of the project in build/$(1) with the setting $(2), which leaves the usual build alone.
define build_copy
	mkdir -p build/$(1)
	find build/$(1) -name '*.py' -delete
	tar -cf - --exclude '*.c' --exclude '*.so' --exclude __pycache__ \
		hbcore tests bench docs examples LICENSE README.md pyproject.toml setup.py | tar -xf - -C build/$(1)
	cd build/$(1) && $(2) $(abspath $(BIN))/python setup.py --quiet build_ext --inplace
endef

test-checked: $(VENV)/.test
	$(call build_copy,checked,HBCORE_CHECKED=1)
	cd build/checked && PYTHONPATH=$$PWD $(PYTEST) $(ARGS)

# Needs gcc on Linux. Any report fails the run. Those of undefined behaviour always go to stderr, which pytest must not take.
test-sanitised: $(VENV)/.test
	$(call build_copy,sanitised,HBCORE_SANITISED=1)
	cd build/sanitised && rm -rf reports && mkdir reports && \
	PYTHONPATH=$$PWD LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:halt_on_error=0:allocator_may_return_null=1:log_path=$$PWD/reports/address \
	UBSAN_OPTIONS=print_stacktrace=1 $(PYTEST) --capture=sys $(ARGS) 2> stderr.txt; status=$$?; \
	grep -A 5 'runtime error:' stderr.txt > reports/undefined; ! grep -r '' reports && exit $$status

# CFLAGS replaces the flags that Python was built with, some of which only gcc may know.
test-clang: $(VENV)/.test
	$(call build_copy,clang,CC=clang LDSHARED="clang -shared" CFLAGS="-DNDEBUG -fwrapv")
	cd build/clang && PYTHONPATH=$$PWD $(PYTEST) $(ARGS)

test-aarch64: $(VENV)/.test $(AARCH64)/cross
	$(call build_copy,aarch64,$(AARCH64)/cross)
	cd build/aarch64 && PYTHONPATH=$$PWD $(ONE_THREAD) $(AARCH64)/python $(RUN_TESTS) $(ARGS)

$(AARCH64)/cross: tools/aarch64.sh $(VENV)/.test
	tools/aarch64.sh $(AARCH64) $(BIN)/python --requirement $(VENV)/.test.txt

wheel:
	$(ONE_THREAD) $(PYTHON) tools/check_install.py --routes wheel --manylinux dist $(ARGS)

test-install:
	$(ONE_THREAD) $(PYTHON) tools/check_install.py --suite

test-lowest:
	$(ONE_THREAD) $(PYTHON) tools/check_install.py --suite --lowest

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(NATIVE) $(shell find tests -name '*.pyx')
	$(BIN)/mypy

bench: $(VENV)/.built $(VENV)/.test
	$(BIN)/python -m bench --quick

docs: $(VENV)/.built $(VENV)/.docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning docs build/docs

clean:
	rm -rf $(VENV) build dist hbcore.egg-info
	find hbcore \( -name '*.c' -o -name '*.so' \) -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip

$(VENV)/.built: pyproject.toml setup.py $(NATIVE) $(shell find hbcore -name '*.pxi') | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Installs the dependencies and one extra, without compiling the package. Two have no free-threaded wheels.
$(VENV)/.test $(VENV)/.lint $(VENV)/.docs: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
	print(*project['dependencies'], *project['optional-dependencies']['$*'], sep='\n')" > $@.txt
	if $(BIN)/python -VV | grep -q free-threading; then sed -E -i.all '/^(polars|bed-reader)/d' $@.txt; fi
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@
