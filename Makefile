# `make run` and the other targets install what they need into .venv, unless PYTHON names an interpreter that has it.
PYTHON ?= .venv/bin/python
INSTALLED := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/.installed)
SWEEPS := $(basename $(notdir $(wildcard conf/experiment/*.yaml)))

.PHONY: run install test test-slow test-gpu lint docs bench $(SWEEPS)

run: $(INSTALLED)
	$(PYTHON) -m src.train strategy=lpr lr=0.5 omega=0.01 $(ARGS)

install: $(INSTALLED)

.venv/.installed: pyproject.toml
	python3 -m venv .venv
	.venv/bin/python -m pip install --editable '.[dev]'
	touch $@

test: $(INSTALLED)
	MINDGAP_OFFLINE=1 $(PYTHON) -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-slow: $(INSTALLED)
	MINDGAP_OFFLINE=1 $(PYTHON) -m pytest --quiet -m slow $(ARGS)

test-gpu: $(INSTALLED)
	$(PYTHON) -m benchmarks.speed.gpu $(ARGS)

lint: $(INSTALLED)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as lint; lint()'

docs: $(INSTALLED)
	$(PYTHON) scripts/generate_reference.py
	rm -rf build/manual
	mkdir -p build/manual/benchmarks build/manual/multirun
	cp -r README.md CHANGELOG.md CONTRIBUTING.md CITATION.cff docs examples build/manual
	cp -r benchmarks/results build/manual/benchmarks
	cp multirun/README.md build/manual/multirun
	$(PYTHON) -m zensical build --clean --strict

bench: $(INSTALLED)
	$(PYTHON) -m benchmarks.speed $(ARGS)

tuned: $(INSTALLED)
	$(PYTHON) -m mindgap tune experiment=$@ $(ARGS)

$(filter-out tuned,$(SWEEPS)): $(INSTALLED)
	$(PYTHON) -m src.train -m experiment=$@ $(ARGS)
