PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
HOST ?= vllm
ARGS ?=

UV := .tools/bin/uv
MAIN := .venvs/vllm/bin
OLDEST := .venvs/vllm-oldest/bin
SGLANG := .venvs/sglang/bin
# Only this SGLang comes with its GPU kernels.
SGLANG_OLDEST := .venvs/sglang-oldest/bin
OMNI := .venvs/omni/bin

# Hosts report usage and probe outside addresses unless told not to.
export VLLM_NO_USAGE_STATS := 1
export DO_NOT_TRACK := 1
export VLLM_HOST_IP := 127.0.0.1
export SGLANG_HOST_IP := 127.0.0.1
export GLOO_SOCKET_IFNAME := lo
# Without bytecode, each of a host's processes spends half a minute compiling its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve serve-vllm serve-sglang serve-omni test test-all test-core test-vllm test-vllm-oldest test-sglang test-omni
.PHONY: serve-sglang-oldest test-sglang-oldest test-newest
.PHONY: test-threads test-races test-released
.PHONY: test-sanitized test-arm test-nodes test-install gpu-offline gpu-test gpu-report gpu-bench lint lock-filter
.PHONY: bench-models bench-served bench-host_cost bench-diffusion
.NOTPARALLEL:

serve: serve-$(HOST)

serve-vllm serve-sglang serve-sglang-oldest: serve-%: env-%
	.venvs/$*/bin/atom serve $(MODEL) $(ARGS)

# The default model is not a diffusion pipeline.
ifeq ($(origin MODEL),file)
serve-omni:
	$(error Give a diffusion pipeline, as MODEL=FOLDER or MODEL=HUB_NAME)
else
serve-omni: env-omni
	$(OMNI)/atom serve $(MODEL) $(ARGS)
endif

# A new tests/core/test_NAME_kernels.py joins these by its name.
KERNEL_TESTS := $(wildcard tests/core/test_*kernels.py) $(addprefix tests/core/test_,attention.py moe.py rounded_matmuls.py block_terms.py pair_strips.py)
# Both need GCC. ThreadSanitizer also needs addresses that are not randomized.
WITH_ASAN = env LD_PRELOAD='$(shell c++ -print-file-name=libasan.so) $(shell c++ -print-file-name=libstdc++.so)' \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 $(MAIN)/pytest --capture=sys
WITH_TSAN = setarch -R env LD_PRELOAD='$(shell c++ -print-file-name=libtsan.so) $(shell c++ -print-file-name=libstdc++.so)' \
	TSAN_OPTIONS=halt_on_error=1 OMP_NUM_THREADS=1 ATOM_CPU_ISA=portable $(MAIN)/pytest --capture=sys
RACES := $(KERNEL_TESTS) tests/core/test_threads.py -k 'portable or any_count'
# One build to compile, which on x86 has the integer kernels.
ONE_BUILD := $(if $(filter x86_64,$(shell uname -m)),avx2,portable)

# Every suite's quick tests, the longest suite first. The commit's hash picks some slow tests, and those for the sanitizers.
QUICK := -m 'not slow' $(ARGS)
EVERY_VERSION := -m 'every_version and not slow' $(ARGS)
test: env-vllm env-vllm-oldest env-sglang env-sglang-oldest env-omni
	@$(PYTHON) scripts/run_suites.py \
		"$(MAIN)/pytest tests/hosts tests/vllm --slow-sample 2 $(ARGS)" \
		"$(SGLANG)/pytest tests/hosts tests/sglang --slow-sample 2 $(ARGS)" \
		"$(MAIN)/pytest tests/core --slow-sample 6 $(ARGS)" \
		"$(OLDEST)/pytest tests/hosts tests/vllm $(EVERY_VERSION)" \
		"$(OMNI)/pytest tests/omni --slow-sample 1 $(ARGS)" \
		"$(SGLANG_OLDEST)/pytest tests/hosts tests/sglang $(EVERY_VERSION)" \
		"$(MAIN)/pytest tests/gpu --slow-sample 1 $(ARGS)" \
		"$(WITH_ASAN) $(KERNEL_TESTS) tests/core/test_kernel_guards.py -k $(ONE_BUILD) --sample 20 $(ARGS)" \
		"$(WITH_TSAN) $(RACES) --sample 10 $(ARGS)"

test-all: test-core test-vllm test-vllm-oldest test-sglang test-sglang-oldest test-omni
test-all: gpu-offline test-sanitized test-threads test-races test-install

# The plugins' quick suites on each host's newest release, outside the lock. One test uses the locked vLLM.
test-newest: newest-vllm newest-sglang newest-omni env-vllm
	@$(PYTHON) scripts/run_suites.py \
		$(foreach host,vllm sglang,".venvs/newest-$(host)/bin/pytest tests/hosts tests/$(host) $(QUICK)") \
		".venvs/newest-omni/bin/pytest tests/omni $(QUICK)"

test-core: env-vllm
	$(MAIN)/pytest tests/core $(ARGS)

# Needs RELEASED_CONFIGS=FOLDER, with the config.json of each released model as OWNER--MODEL.json.
test-released: env-vllm
	$(if $(RELEASED_CONFIGS),,$(error Give RELEASED_CONFIGS=FOLDER))
	$(MAIN)/pytest tests/core/test_released_configs.py $(ARGS)

test-vllm: env-vllm
	$(MAIN)/pytest tests/hosts tests/vllm $(ARGS)

test-vllm-oldest: env-vllm-oldest
	$(OLDEST)/pytest tests/hosts tests/vllm $(ARGS)

# One test takes vLLM from its environment.
test-sglang: env-sglang env-vllm
	$(SGLANG)/pytest tests/hosts tests/sglang $(ARGS)

test-sglang-oldest: env-sglang-oldest env-vllm
	$(SGLANG_OLDEST)/pytest tests/hosts tests/sglang $(ARGS)

test-omni: env-omni
	$(OMNI)/pytest tests/omni $(ARGS)

# The kernels' tests on builds with AddressSanitizer and UBSan.
test-sanitized: env-vllm
	$(WITH_ASAN) tests/core -k 'amx or avx or portable' $(ARGS)

test-threads: env-vllm
	for threads in 1 2 16 67; do $(MAIN)/pytest $(KERNEL_TESTS) --threads $$threads $(ARGS) || exit; done

test-races: env-vllm
	$(WITH_TSAN) $(RACES) $(ARGS)

test-arm: env-vllm
	scripts/test_arm.sh $(ARGS)

test-nodes: env-vllm env-sglang
	$(MAIN)/pytest tests/nodes $(ARGS)
	$(SGLANG)/pytest tests/nodes/test_sglang_disaggregation.py $(ARGS)

test-install: env-vllm
	$(MAIN)/pytest tests/install $(ARGS)

# AITER_SOURCE=PATH and MORI_SOURCE=PATH also check the stand-ins against checkouts of those.
gpu-offline: env-vllm
	CUDA_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES= $(MAIN)/pytest tests/gpu $(ARGS)

HOST_MODELS := tests/hosts/test_models.py tests/hosts/test_long_context.py::test_longrope_keeps_to_its_original_context_unless_asked
gpu-test: env-vllm env-sglang-oldest
	@$(MAIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU")'
	$(MAIN)/pytest tests/gpu --ignore tests/gpu/test_targets.py $(ARGS)
	ATOM_GPU=1 $(MAIN)/pytest $(HOST_MODELS) tests/hosts/test_caches.py tests/hosts/test_images.py tests/vllm/test_models.py tests/vllm/test_gpu.py \
		--deselect 'tests/hosts/test_caches.py::test_state_across_prefix_hits_and_preemption[qwen3-next-2]' $(ARGS)
	ATOM_GPU=1 $(SGLANG_OLDEST)/pytest $(HOST_MODELS) tests/hosts/test_larger_models.py tests/sglang/test_failures.py $(ARGS)

gpu-report: env-vllm
	$(MAIN)/python -m benchmarks.gpu_report $(ARGS)

gpu-bench: env-vllm env-sglang-oldest
	$(MAIN)/python -m benchmarks.gpu_kernels
	$(MAIN)/python -m benchmarks.gpu_models --sglang $(SGLANG_OLDEST)/python $(ARGS)

lint: env-vllm
	$(MAIN)/ruff check
	$(MAIN)/ruff format --check
	$(MAIN)/python scripts/lint_assignments.py packages benchmarks scripts tests
	$(MAIN)/clang-format --dry-run --Werror packages/atom-core/csrc/*/* packages/atom-core/src/atom_core/kernels/cpu/atom.h
	$(MAIN)/mypy
	PYTHONPATH=packages/atom-omni/src:packages/atom-sglang/src $(MAIN)/lint-imports

# Runs benchmarks/NAME.py.
bench-%: env-vllm
	$(MAIN)/python -m benchmarks.$* $(ARGS)

bench-models bench-served bench-host_cost bench-images bench-starting: bench-%: env-vllm env-sglang
	$(MAIN)/python -m benchmarks.$* --sglang $(SGLANG)/python $(ARGS)

bench-diffusion: env-omni
	$(OMNI)/python -m benchmarks.diffusion $(ARGS)

env-%: $(UV) lock-filter
	UV_PROJECT_ENVIRONMENT=.venvs/$* $(UV) sync --quiet --group $*
	@# uv has put addresses back into the lock. If that is all, stop git from listing it as modified.
	@if [ -e .git ] && git diff --quiet uv.lock; then git add uv.lock; fi

newest-%: $(UV)
	$(PYTHON) scripts/install_newest.py $*

lock-filter:
	@if [ -e .git ]; then git config filter.uv-lock.clean '$(PYTHON) scripts/clean_lock.py'; fi

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet 'uv>=0.13,<0.14'
