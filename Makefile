PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# uv leaves modules to be compiled on their first import, so the bytecode must be cached.
unexport PYTHONDONTWRITEBYTECODE

PONG := --algo dueling_ddqn --env PongNoFrameskip-v4
# The trained agent wins a game in fewer steps than these.
AGENT := $(PONG) -f rl-trained-agents -n 2500
HAS_DISPLAY := $(DISPLAY)$(WAYLAND_DISPLAY)$(filter Darwin,$(shell uname))

.PHONY: train enjoy test lint pytest test-cuda install

train: install
	$(BIN)/python -m rl_zoo3.train $(PONG)

enjoy: install
ifneq ($(HAS_DISPLAY),)
	$(BIN)/python -m rl_zoo3.enjoy $(AGENT)
else
	$(BIN)/python -m rl_zoo3.record_video $(AGENT) --no-render -o videos
endif

# Mypy uses one core, so it runs beside pytest.
test: install
	$(MAKE) --jobs 2 lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

pytest: install
	$(BIN)/pytest -n 2

test-cuda: install
	$(BIN)/pytest -m cuda -n 4
	$(BIN)/python benchmarks/speed.py --device cuda --seconds 1

install: .venv/installed

.venv/installed: .python-version setup.cfg pyproject.toml constraints.txt $(wildcard startup/*.py)
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt --editable ".[test,box2d,onnx,ray]"
	touch $@
