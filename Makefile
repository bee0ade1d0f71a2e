# `make serve` and `make test` each make .venv first if it is missing or out of date.
# They find or download a suitable Python for it, unless PYTHON= names one.

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt
ON_TWO_CORES := -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: serve test test-slow test-long test-browser test-tpu-compiler check stubs constraints FORCE

serve: .venv/.serve
	@exec $(BIN)/podserve serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ON_TWO_CORES) $(ARGS)
	$(if $(TPU_EXTRA),$(BIN)/pytest -m reference)

# Jobs and slices on a cluster, several hosts, installs, and tracing for a TPU. CI runs them too.
test-slow: .venv/.dev
	$(BIN)/pytest $(ON_TWO_CORES) -m 'slow and not long' $(ARGS)

# Large models, upgrades and long simulations.
test-long: .venv/.dev
	$(BIN)/pytest -m long $(ARGS)

# The live page in a browser. It installs Playwright, which drives the machine's own Chromium.
test-browser: .venv/.dev
	@command -v chromium >/dev/null || \
		{ echo "chromium is not on PATH. On Debian: apt-get install chromium"; exit 1; }
	$(INSTALL) --editable '.[browser]'
	$(BIN)/pytest -m browser $(ARGS)

# Installs libtpu, and runs the tests that are skipped without it. CI does not run it.
test-tpu-compiler: .venv/.dev
	$(INSTALL) --editable '.[tpu]'
	$(BIN)/pytest -m 'tpu_compiler and not long' $(ARGS)

check: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright
	$(BIN)/python protos/generate.py --check
	$(BIN)/pytest -q tests/test_imports.py

stubs: .venv/.dev
	$(BIN)/python protos/generate.py

# Pins the newest versions that pyproject.toml allows. The tpu extra pins libtpu itself.
constraints: .venv/pyvenv.cfg
	$(BIN)/uv pip compile --quiet --upgrade --extra dev --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml

# The script rewrites this file only when it makes a new .venv.
.venv/pyvenv.cfg: FORCE
	@$(or $(shell command -v python3),$(PYTHON),python3) deploy/make_venv.py $(PYTHON)

# A TPU host shows its chips as these device files, and needs libtpu.
TPU_EXTRA = $(if $(shell ls /dev/accel[0-9]* /dev/vfio/[0-9]* 2>/dev/null),--editable '.[tpu]')

# An install also compiles the CPU's kernels.
INSTALLED_FROM := pyproject.toml setup.py constraints.txt $(wildcard worker/backend/cpu/csrc/*)

.venv/.serve: $(INSTALLED_FROM) .venv/pyvenv.cfg
	@echo "Installing podserve into .venv (about 8 GB the first time)"
	@$(INSTALL) --editable . $(TPU_EXTRA)
	@touch $@

.venv/.dev: $(INSTALLED_FROM) .venv/pyvenv.cfg
	@echo "Installing podserve and its test tools into .venv (about 9 GB the first time)"
	@$(INSTALL) --editable '.[dev]' $(TPU_EXTRA)
	@touch $@ .venv/.serve
