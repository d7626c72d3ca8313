# Each target first installs whatever it needs. SAGE=path names the Sage to use.
PYTHON ?= python3
SETUP = $(PYTHON) sage-setup.py $(if $(SAGE),--sage "$(SAGE)")
DEVELOP = $(SETUP) --editable

.PHONY: install develop demo test lint bench notebook doc

install:
	$(SETUP)

develop:
	$(DEVELOP) --extras test,lint,doc

demo:
	@$(SETUP) --then -m sage_svm $(if $(DATA),"$(DATA)") $(ARGS)

test:
	@$(DEVELOP) --extras test --then tests/run_examples.py
	@$(DEVELOP) --extras test --then -m pytest $(ARGS)

lint:
	@$(DEVELOP) --extras lint --then -m ruff check .
	@$(DEVELOP) --extras lint --then -m ruff format --check .
	@$(DEVELOP) --extras lint --then -m mypy
	@$(DEVELOP) --extras lint --then -c "from importlinter.cli import lint_imports_command as main; main()"

bench:
	@$(DEVELOP) --extras bench --then benchmarks/run.py $(ARGS)

notebook:
	@$(SETUP) --extras notebook --then -m jupyterlab notebooks $(ARGS)

doc:
	@$(DEVELOP) --extras doc --then -m sphinx -q -W -E -c docs . build/site
	@echo "The manual, the lessons and the reference are in build/site/index.html"
