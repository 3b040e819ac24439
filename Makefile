PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint faults slow

demo: .venv/.installed
	$(BIN)/raysegda demo

test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

faults: .venv/.installed-dev .servers
	$(BIN)/pip install -e '.[server]'
	$(BIN)/pytest -m "" -rP tests/test_faults.py tests/test_faults_cluster.py tests/test_autoscaling.py

slow: .venv/.installed-dev
	$(BIN)/pytest -m slow --ignore-glob 'tests/test_faults*' --ignore tests/test_autoscaling.py

.servers:
	micromamba create --yes --prefix $(CURDIR)/.servers --channel conda-forge postgresql seaweedfs

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.installed
