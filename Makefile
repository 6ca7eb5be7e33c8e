# The tests run on this version of Python, and the package on this or any newer one.
VERSION := $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_VENV := .venv-demo
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

# PYTHON names another interpreter. The demo's is looked up from outside this directory, where pyenv
# does not swap it for the one in .python-version.
TEST_PYTHON = $(or $(PYTHON),python$(VERSION))
DEMO_PYTHON = $(or $(PYTHON),$(shell cd .. && python3 -c 'import sys; print(sys.executable)'),python3)
IS_NEW_ENOUGH := import sys; sys.exit(sys.version_info < tuple(map(int, "$(VERSION)".split("."))))

.PHONY: install demo test validate examples lint typecheck docs test-containers

install: $(VENV)/installed

$(VENV)/installed: setup.cfg pyproject.toml requirements.lock .python-version
	@test -x $(BIN)/pip || "$(TEST_PYTHON)" -m venv $(VENV) || { \
		echo "The tests need Python $(VERSION) and its venv module. Install it, or add PYTHON=/path/to/python." >&2; \
		exit 1; }
	@$(BIN)/python --version | grep -qF "Python $(VERSION)." || { \
		echo "$(VENV) is not a Python $(VERSION) environment. Remove it, and run this again." >&2; \
		exit 1; }
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[test]"
	touch $@

$(DEMO_VENV)/installed: setup.cfg pyproject.toml requirements.lock
	@"$(DEMO_PYTHON)" -c '$(IS_NEW_ENOUGH)' || { \
		echo "bids_petvae needs Python $(VERSION) or newer, which $(DEMO_PYTHON) is not." >&2; \
		echo "Install a newer one, and run: make demo PYTHON=/path/to/python" >&2; \
		exit 1; }
	test -x $(DEMO_VENV)/bin/pip || "$(DEMO_PYTHON)" -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --constraint requirements.lock --editable .
	touch $@

demo/bids/dataset_description.json: | $(DEMO_VENV)/installed
	rm -rf demo
	$(DEMO_VENV)/bin/bids_petvae_simulate demo/bids --variants

demo: $(DEMO_VENV)/installed demo/bids/dataset_description.json
	$(DEMO_VENV)/bin/bids_petvae demo/bids demo/out group

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --no-site-packages --no-warn-unused-ignores --cache-dir .mypy_cache/package
	$(BIN)/lint-imports

# lint checks the package's own types. This adds the libraries' stubs, whose overloads take minutes.
typecheck: install
	$(BIN)/mypy

test: lint
	$(PYTEST) -m "not validation"

# Accuracy, calibration and privacy on large cohorts, and the runs that train their own model.
validate: install
	$(PYTEST) -m validation

examples: install
	$(PYTEST) tests/test_examples.py

docs: install
	$(BIN)/sphinx-build --builder html --fail-on-warning --fresh-env --quiet docs build/docs

test-containers:
	tools/test_containers.sh
