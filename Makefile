# `make demo CUDA=cu12` suits a driver older than CUDA 13.
CUDA ?= cu13
PYTHON_VERSION ?= $(shell cat .python-version)
# More requirements to resolve together with the project's, such as `torch`.
PACKAGES ?=

BIN := .venv/bin
LOCAL_UV := $(CURDIR)/.uv
UV := $(if $(shell uv --version 2>/dev/null),uv,.uv/bin/uv)
INSTALL := $(UV) pip install --python $(BIN)/python $(PACKAGES) --editable
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-all lint install-demo install-test venv uv

demo: install-demo
	$(BIN)/tensorcore resnet

test: install-test
	$(PYTEST)

test-all: install-test
	$(PYTEST) --exhaustive

lint: install-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy

install-demo: venv
	$(INSTALL) ".[$(CUDA),demo]"

install-test: venv
	$(INSTALL) ".[$(CUDA),demo,sass,test]"

# Replaces a .venv whose interpreter is missing or has another version. uv finds the interpreter, or downloads it.
venv: $(UV)
	@$(BIN)/python --version 2>/dev/null | grep -qwF "Python $(PYTHON_VERSION)" \
		|| { rm -rf .venv && $(UV) venv --no-project --seed --python $(PYTHON_VERSION) .venv; }

# Debian packages venv and pip separately, so either may be missing. In this directory, pyenv's python3 would fail
# unless pyenv has the version in .python-version.
.uv/bin/uv:
	cd / && { python3 -m venv --clear "$(LOCAL_UV)" && "$(LOCAL_UV)/bin/pip" install --quiet uv \
		|| python3 -m pip install --quiet --upgrade --target "$(LOCAL_UV)" uv \
		|| { echo "error: cannot install uv with python3; see https://docs.astral.sh/uv/" >&2; exit 1; }; }
