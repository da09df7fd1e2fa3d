PYTHON ?= python3
BIN := .venv/bin
# transformers needs tokenizers 0.23, so it gets a second environment, layered over the first.
HF_BIN := .venv-hf/bin
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
# The benchmarks' peers have no wheels for Python 3.15, so they get an interpreter of their own.
PEER_PYTHON ?= python3.14
PIP_INSTALL := $(BIN)/pip install --quiet --constraint pins/main.txt

.PHONY: install peers run lint test test-slurm

install: .venv/dev-installed
peers: .venv-peers/installed

# An environment of another Python version is replaced.
.venv/run-installed: pyproject.toml pins/main.txt .python-version
	$(PYTHON) -m venv $$(test -d .venv/lib/python$$(cat .python-version) || echo --clear) .venv
	$(PIP_INSTALL) --editable .
	touch $@

.venv/dev-installed: .venv/run-installed
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@

.venv-peers/installed: pins/peers.txt
	$(PEER_PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/pip install --quiet --requirement pins/peers.txt
	touch $@

.venv-hf/installed: .venv/dev-installed pins/transformers.txt
	$(PYTHON) -m venv --clear .venv-hf
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(HF_BIN)/python $(SITE))/main.pth"
	$(HF_BIN)/python -m pip install --quiet --requirement pins/transformers.txt
	touch $@

run: .venv/run-installed
	$(BIN)/python train.py tokenizer=gpt2 model=tiny seed=0

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: lint .venv-hf/installed
	$(HF_BIN)/python -m pytest -q -n auto --maxprocesses 4 -m 'transformers or both_tokenizers'
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m 'not transformers'

# Needs Debian's slurmctld, slurmd, slurm-client and munge. The daemons stop when the tests end.
test-slurm: install
	$(BIN)/python scripts/local_slurm.py $(BIN)/python -m pytest -q tests/slurm/check_slurm.py
