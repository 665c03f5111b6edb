PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
UV := $(BIN)/uv
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
CORE_DEPENDENCIES = $(shell sed -n '/^dependencies = /,/^]/s/^ *\(".*"\),/\1/p' pyproject.toml)
PYTEST_FLAGS := -q --timeout 300
MAIN_FLAGS = $(PYTEST_FLAGS) -n 3 --dist loadgroup -m "not gpu" -k "not in_frameworks"
COMPILE := -m compileall -q service stages monitors tests/support.py tests/simgpu/simgpu.py
QUICK_TESTS := $(patsubst %,'%',$(shell grep ^tests tests/quick.txt))
# The verdicts, and what a new Python tends to change: pickles, bytecode, threads, forks, signals, asyncio and debugging.
NEWEST_TESTS := $(patsubst %,tests/stages/test_%.py,teardown like_a_plain_call threads randomness)
NEWEST_TESTS += $(patsubst %,tests/ways_to_run/test_%.py,cells commands generators_and_async map sessions)
NEWEST_TESTS += tests/service/test_values.py tests/monitors/test_verdicts.py tests/monitors/test_escapes.py
WITH_CUDA_BUILDS := $(VENV)-cuda/bin/python tests/simgpu/simgpu.py run --cuda-builds

# Google's client libraries would otherwise look for a cloud's metadata server.
export NO_GCE_CHECK := true
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: bytecode demo test test-long lint test-frameworks test-flink test-tfx test-deploy bench soak campaign
.PHONY: gpu-wheels test-gpu demo-simulated test-newest test-orchestrators test-image test-ray test-cuda demo-pytorch

# On a machine with no GPU, TensorFlow would log that as an error.
demo demo-simulated: export TF_CPP_MIN_LOG_LEVEL := 3
demo-simulated: export TF_ENABLE_ONEDNN_OPTS := 0

demo: $(VENV)/ready
	@$(BIN)/vacate run docs/examples/flights.py
	@printf '\nTo see the failure that vacate prevents, on a simulated GPU: make demo-simulated\n'

demo-simulated: $(VENV)/ready
	@$(BIN)/python tests/simgpu/simgpu.py run --release-lag-ms 300 -- $(BIN)/python docs/examples/problem_and_cure.py

demo-pytorch: $(VENV)-cuda/ready
	@$(WITH_CUDA_BUILDS) --release-lag-ms 300 -- $(VENV)-cuda/bin/python docs/examples/pytorch_problem_and_cure.py

# Tests start thousands of Pythons, and where those may not write bytecode, each would compile vacate again.
bytecode: $(VENV)/ready
	$(BIN)/python $(COMPILE)

test: bytecode
	@$(BIN)/pytest $(MAIN_FLAGS) $(QUICK_TESTS)

test-long: bytecode
	@$(BIN)/pytest $(MAIN_FLAGS) --timeout 600 $(addprefix --deselect ,$(QUICK_TESTS))

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/public_types.py
	$(BIN)/pyright --pythonpath $(BIN)/python tests/public_types.py
	$(BIN)/lint-imports
	$(BIN)/python tests/import_circles.py

soak: $(VENV)/ready
	SOAK_STAGES=1000 $(BIN)/pytest -q -s tests/test_soak.py

campaign: $(VENV)/ready
	$(BIN)/python tests/sharing/histories.py 20000
	$(BIN)/python tests/sharing/shared_histories.py 1000
	PYTHONPATH=$(abspath tests):$(abspath tests/simgpu) $(BIN)/python tests/sharing/campaign.py 200
	PYTHONPATH=$(abspath tests):$(abspath tests/simgpu) $(BIN)/python tests/sharing/lanes.py 800

# PyTorch and JAX, and tests/gpu on the simulated driver: on Python 3.12, with vacate not installed.
test-frameworks: $(VENV)-frameworks/ready
	$(VENV)-frameworks/bin/python $(COMPILE)
	$(MAKE) gpu-wheels PYTHON=$(VENV)-frameworks/bin/python
	$(VENV)-frameworks/bin/python -m pytest -q -k "not in_standard and not in_tensorflow" tests/frameworks tests/parity/test_parity.py
	$(VENV)-frameworks/bin/python tests/simgpu/simgpu.py run -- $(VENV)-frameworks/bin/python tests/gpu/offline.py $$(mktemp -u)

# tests/gpu on the simulated driver, with the CUDA builds of PyTorch and JAX that PyPI has.
test-cuda: $(VENV)-cuda/ready
	$(VENV)-cuda/bin/python $(COMPILE)
	$(WITH_CUDA_BUILDS) --gpus 2 -- $(VENV)-cuda/bin/python -m pytest $(PYTEST_FLAGS) -rs tests/gpu

# The core on the newest Python, without TensorFlow.
test-newest: $(VENV)-newest/ready
	$(VENV)-newest/bin/python $(COMPILE)
	$(VENV)-newest/bin/python -m pytest $(PYTEST_FLAGS) -n 3 $(NEWEST_TESTS)

# On a machine with a network: gather what tests/gpu needs, for Python $(GPU_PYTHON) on $(GPU_MACHINE).
gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip download -q -d wheels -c constraints.txt --only-binary :all: --python-version $(GPU_PYTHON) \
		$(foreach glibc,2014 _2_28,--platform manylinux$(glibc)_$(GPU_MACHINE)) pytest $(CORE_DEPENDENCIES)

# On the machine with the GPU, from a copy that has those wheels. It needs no network, no pip and no compiler.
test-gpu:
	$(PYTHON) tests/gpu/offline.py

test-orchestrators: bytecode $(VENV)-orchestrators/ready
	$(VENV)-orchestrators/bin/python -m pytest $(PYTEST_FLAGS) -n 2 tests/orchestrators

# It installs what deploy/Dockerfile installs, which is about 7 GB.
test-image: $(VENV)/ready
	$(UV) venv -q --allow-existing --python $(BIN)/python $(VENV)-image
	$(UV) pip install -q -p $(VENV)-image -c constraints.txt ".[tft,report]" "tensorflow[and-cuda]"
	IMAGE_VENV=$(abspath $(VENV))-image $(BIN)/pytest $(PYTEST_FLAGS) tests/deploy/test_image.py

# Ray asks cloud metadata addresses whatever its settings say, so it gets a network of its own.
test-ray: bytecode
	unshare -rn $(BIN)/pytest $(PYTEST_FLAGS) tests/cluster

test-flink: $(VENV)/ready
	mvn -q -B -f tests/flink/pom.xml dependency:copy-dependencies -DoutputDirectory=$(abspath $(VENV))/flink
	FLINK_JARS=$(abspath $(VENV))/flink $(BIN)/pytest $(PYTEST_FLAGS) --timeout 600 tests/flink

# Needs Debian's prometheus, chromium, chromium-driver and systemd packages.
test-deploy: $(VENV)/ready
	$(UV) pip install -q -p $(VENV) -c constraints.txt --group deploy
	PATH=$(BIN):$$PATH $(BIN)/pytest $(PYTEST_FLAGS) tests/deploy

bench: $(VENV)/ready $(VENV)-frameworks/ready
	$(UV) pip install -q -p $(VENV) --compile-bytecode -c constraints.txt --group bench
	$(UV) pip install -q -p $(VENV)-frameworks --compile-bytecode -c constraints.txt apache-beam pebble ray
	MODEL_PYTHON=$(abspath $(VENV))-frameworks/bin/python \
		$(BIN)/python tests/simgpu/simgpu.py run -- $(BIN)/python tests/benchmarks/run.py $(ONLY)

test-tfx: bytecode $(VENV)-tfx/ready
	$(VENV)-tfx/bin/python -m pytest $(PYTEST_FLAGS) --timeout 600 -n 2 tests/tfx

$(VENV)-tfx/ready: $(VENV)/ready tests/tfx/constraints.txt tests/tfx/make_environment.sh
	PYTHON=$(BIN)/python tests/tfx/make_environment.sh $(UV) $(@D)
	touch $@

# Without compiled bytecode, TensorFlow takes three times as long to import.
$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt uv
	$(UV) pip install -q -p $(VENV) --compile-bytecode -c constraints.txt -e ".[examples]" --group dev
	touch $@

$(VENV)-orchestrators/ready: $(VENV)/ready tests/orchestrators/constraints.txt
	$(UV) venv -q --clear --python $(BIN)/python $(@D)
	$(UV) pip install -q -p $(@D) --compile-bytecode -c tests/orchestrators/constraints.txt -e . --group orchestrators
	touch $@

$(VENV)-newest/ready: $(VENV)/ready
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge python=3.13
	$(UV) pip install -q -p $(@D) --compile-bytecode -c constraints.txt -e ".[beam,report]" hypothesis ipykernel pandas pexpect \
		duckdb pydantic pyte tqdm pytest-cov pytest-timeout pytest-xdist scikit-learn
	touch $@

# This is about 6 GB. It borrows a Python that is new enough for JAX.
$(VENV)-cuda/ready: $(VENV)/ready $(VENV)-frameworks/ready
	$(UV) venv -q --clear --python $(VENV)-frameworks/bin/python $(@D)
	$(UV) pip install -q -p $(@D) --compile-bytecode -e . --group cuda-builds
	touch $@

# These are the CPU builds, since the simulated GPU computes nothing.
$(VENV)-frameworks/ready: pyproject.toml constraints.txt
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge python=3.12 pytorch-cpu jax "jaxlib=*=cpu*" "llama.cpp=*=cpu*" pip
	$(@D)/bin/python -m pip install -q -c constraints.txt cloudpickle msgspec nvidia-ml-py prometheus-client psutil rich typer pytest \
		sentence-transformers "transformers[serving]" datasets python-dotenv gguf gin-config keras lightning mlflow-skinny optuna pandas wandb
	touch $@
