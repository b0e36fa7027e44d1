BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py scripts/setup.sh $(shell find asyncexec -name '*.pyx' -o -name '*.px[di]')
# The PostgreSQL that set-up installed from conda-forge, if it had to.
RUN := $$([ ! -d .postgres/bin ] || echo "env ASYNCEXEC_POSTGRES_BIN=$${ASYNCEXEC_POSTGRES_BIN:-.postgres/bin}")

.PHONY: demo psql example test test-clients soak lint bench

demo: .venv/ready
	@$(RUN) $(BIN)/python -m asyncexec demo

psql: .venv/ready
	@$(RUN) $(BIN)/python -m asyncexec demo --psql

example: .venv/ready
	@$(RUN) $(BIN)/python examples/saas/run.py $(ARGS)

test-clients: .venv/ready-test
	@$(MAKE) --no-print-directory test ARGS="-m clients $(ARGS)"

test: .venv/ready-test
	@$(RUN) $(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

# It takes hours. `make --keep-going soak` goes on after a part has failed.
soak: soak-tests soak-release soak-rules soak-fuzz soak-faults soak-packaging

soak-tests: .venv/ready-test
	@ASYNCEXEC_SOAK=1 $(MAKE) --no-print-directory test

soak-fuzz: .venv/ready-test
	@$(RUN) $(BIN)/python -m tests.soak.fuzz $(ARGS)
	@$(RUN) $(BIN)/python -m tests.soak.fuzz --files $(ARGS)

soak-%: .venv/ready-test
	@$(RUN) $(BIN)/python -m tests.soak.$* $(ARGS)

lint: .venv/ready-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache

bench: .venv/ready-bench
	@$(RUN) $(BIN)/python -m bench $(ARGS)

.venv/ready: $(BUILD_INPUTS)
	scripts/setup.sh
	@touch $@

.venv/ready-%: $(BUILD_INPUTS)
	scripts/setup.sh $*
	@touch .venv/ready $$(echo ,$* | sed 's|,| .venv/ready-|g')
