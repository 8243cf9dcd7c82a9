# Short cuts over the CMake presets, which also install what is missing.
#
#   make               builds build/packdot and build/libpackdot.so
#   make webgpu        the same with the WebGPU back end, which later builds then keep
#   make demo          gets a small chat model, quantises it and streams an answer
#   make serve         serves that model, with a chat page, on 127.0.0.1
#   make wheel         builds a Python wheel with its libraries bundled, in dist/
#   make web           builds the WebAssembly module, and serves its page on 127.0.0.1
#   make test          builds and runs the tests
#   make test-install  installs every package elsewhere, and runs the examples against them
#   make test-arm      cross-compiles the kernels for Arm, and tests them under qemu (Debian only)
#   make test-macos    cross-compiles the library and the command for macOS on Arm
#   make test-shaders  translates the last `make test`'s shaders to Metal and HLSL (Debian only)
#   make test-toolkit  compiles the CUDA back end with the oldest toolkit that it allows
#   make test-web      drives that page in headless Chromium (Debian only; installs the oracles)
#   make test-vllm     installs vLLM and packdot in .venv-vllm (10 GB), and tests the plugin there
#   make test-sanitize runs the CPU's tests, and the fuzzers briefly, under ASan and UBSan
#   make test-threads  runs the tests of threading under TSan
#   make fuzz          runs each fuzzer for ten minutes, or for SECONDS
#   make lint          checks formatting, and runs clang-tidy, ruff and mypy
#   make clean
#
#   CUDA=1, CUDA=0     with or without the CUDA back end (default: with it where there is a GPU)
#   CUDA=check         compiles it unoptimised, which is quick, but not for running
#   WEBGPU=1, =0       with or without WebGPU (default: with it on macOS); on Linux, `make test`
#                      then gets a software driver
#   ORACLES=1          also installs torch, transformers, diffusers, onnxruntime and the server's
#                      clients (6 GB)
#   CPU_TARGET=        the sanitizers check every SIMD target, not only this processor's best
#   WERROR=1           treats warnings as errors

ifeq ($(shell uname -s),Darwin)
  WEBGPU ?= 1
else
  software_gpu = $(filter 1,$(WEBGPU))
endif
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
DEPS ?= .deps
PORT ?= 8000
SECONDS ?= 600
processor_has = $(shell grep -sqw $(1) /proc/cpuinfo && echo $(2))
CPU_TARGET ?= $(or $(call processor_has,avx512_vnni,avx512),$(call processor_has,avx2,avx2))
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?

python_groups := package test $(if $(filter 1,$(ORACLES)),oracles clients)
shaders := $(abspath build/shaders)
demo_file := build/$(notdir $(MODEL))-q4_k_m.gguf
sources = $(shell find cli examples frontend include python server src tests web \
  -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# pip's builds read these too.
cuda_when = $(if $(filter $(1),$(CUDA)),$(2))
export PACKDOT_CUDA := $(or $(call cuda_when,1,ON),$(call cuda_when,0,OFF),$(call cuda_when,check,CHECK),AUTO)
export PACKDOT_XGRAMMAR_ROOT := $(abspath $(DEPS))/xgrammar
export PACKDOT_WERROR := $(if $(filter 1,$(WERROR)),ON,OFF)
configure := cmake --preset default -DPACKDOT_CUDA=$(PACKDOT_CUDA) -DPACKDOT_WERROR=$(PACKDOT_WERROR) --log-level=NOTICE
ifeq ($(WEBGPU),1)
  configure += -DPACKDOT_WEBGPU=ON -DPACKDOT_WGPU_ROOT="$(abspath $(DEPS))/wgpu"
else ifeq ($(WEBGPU),0)
  configure += -DPACKDOT_WEBGPU=OFF
endif
with_python := -DPACKDOT_PYTHON=ON -DPython_EXECUTABLE="$(abspath $(VENV))/bin/python"
with_tidy := PATH="$(abspath $(DEPS))/clang-tidy/bin:$$PATH"
with_emscripten := PATH="$(abspath $(DEPS))/emscripten/bin:$$PATH"

for_sanitizers = -DPACKDOT_CPU_TARGET=$(CPU_TARGET) -DPACKDOT_WERROR=$(PACKDOT_WERROR) --log-level=NOTICE
# Older sanitizers crash at random where the kernel spreads addresses widely.
fixed_addresses = $(shell setarch -R true 2>/dev/null && echo setarch -R)

.PHONY: build configure webgpu demo serve wheel site web test test-install test-arm test-macos \
  test-shaders test-toolkit test-web test-vllm sanitized test-sanitize test-threads fuzz lint \
  clean
.NOTPARALLEL:

build: configure
	cmake --build --preset default --target packdot_cli packdot_shared

configure:
	@scripts/install-packages build
ifeq ($(WEBGPU),1)
	@scripts/install-packages webgpu
	@scripts/install-conda "$(DEPS)/wgpu" --no-deps wgpu-native=27 webgpu-headers=0.0.0.2024.11.12
endif
	$(configure) -DPACKDOT_PYTHON=OFF

webgpu:
	$(MAKE) build WEBGPU=1

demo: build $(demo_file)
	build/packdot run $(demo_file) -p "$$PROMPT" -n 200 --temp 0
export PROMPT

serve: build $(demo_file)
	build/packdot serve $(demo_file) --port $(PORT)

$(demo_file): | build
	build/packdot quantize $(MODEL) $@ --type q4_k_m

wheel:
	scripts/build-wheel "$(VENV)"

site:
	@scripts/install-packages build
	@scripts/install-conda "$(DEPS)/emscripten" emscripten=4.0.9
	$(with_emscripten) emcmake cmake --preset web -DPACKDOT_WERROR=$(PACKDOT_WERROR) --log-level=NOTICE
	$(with_emscripten) cmake --build build-web

web: site
	$(with_emscripten) python3 -m http.server --bind 127.0.0.1 --directory build-web/site $(PORT)

# Debian 12's own lavapipe silently ends a shader's loops after 65,535 iterations.
ifeq ($(software_gpu),1)
test: export VK_ADD_DRIVER_FILES := $(abspath $(DEPS))/lavapipe/share/vulkan/icd.d
# Compiling the shaders takes the tests far longer than running them.
test: export GALLIVM_PERF := nopt
test: export PACKDOT_WEBGPU_SHADERS := $(shaders)
endif
test: configure
ifeq ($(software_gpu),1)
	@scripts/install-conda "$(DEPS)/lavapipe" 'mesa-lavapipe>=26'
	@rm -rf "$(shaders)" && mkdir "$(shaders)"
endif
	@if scripts/install-packages python && scripts/install-python "$(VENV)" $(python_groups); then \
	  $(configure) $(with_python); \
	else \
	  echo "Skipping the Python tests: their packages could not be installed." >&2; \
	  test "$$PACKDOT_REQUIRE_ALL" != 1; \
	fi
	cmake --build --preset default
	ctest --preset default --no-tests=error --progress
	@if grep -q '^PACKDOT_PYTHON:BOOL=ON' build/CMakeCache.txt; then "$(VENV)/bin/pytest"; fi

test-install: build
	@scripts/install-python "$(VENV)" test oracles
	"$(VENV)/bin/pytest" tests/install

test-arm:
	scripts/test-arm -DPACKDOT_WERROR=$(PACKDOT_WERROR)

test-macos:
	scripts/test-macos "$(abspath $(VENV))" "$(abspath $(DEPS))" -DPACKDOT_WERROR=$(PACKDOT_WERROR)

test-shaders:
	@test -d "$(shaders)" || $(MAKE) test WEBGPU=1
	scripts/test-shaders "$(abspath $(DEPS))" "$(shaders)"

test-toolkit:
	@scripts/install-packages build
	@scripts/install-conda "$(DEPS)/cuda-12.1" cuda-nvcc-impl=12.1 cuda-cudart-static=12.1 cuda-version=12.1
	cmake --preset cpu -B build-toolkit -DPACKDOT_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=86-real \
	  -DCMAKE_CUDA_COMPILER="$(abspath $(DEPS))/cuda-12.1/bin/nvcc" --log-level=NOTICE
	cmake --build build-toolkit --target packdot_cuda

# The command gives the results that the page must match. Emscripten comes with TypeScript.
test-web: site
	@test -x build/packdot || $(MAKE) build
	@scripts/install-packages browser
	@scripts/install-python "$(VENV)" test oracles browser
	$(with_emscripten) node "$(DEPS)"/emscripten/lib/emscripten-*/node_modules/typescript/bin/tsc -p web
	"$(VENV)/bin/pytest" tests/web

# vLLM needs a PyTorch of its own, and finds the plugin only in an installed package.
test-vllm: build
	@scripts/install-python "$(VLLM_VENV)" vllm
	"$(VLLM_VENV)/bin/python" -m pip install --quiet --no-deps --force-reinstall .
	"$(VLLM_VENV)/bin/pytest" -o pythonpath=tests/python tests/vllm_plugin

sanitized:
	@scripts/install-packages build sanitize
	cmake --preset sanitize $(for_sanitizers)
	cmake --build --preset sanitize

test-sanitize: sanitized
	$(fixed_addresses) ctest --preset sanitize --no-tests=error --progress
	$(fixed_addresses) scripts/fuzz seeded

fuzz: sanitized
	$(fixed_addresses) scripts/fuzz $(SECONDS)

# OpenMP's library is not instrumented, and tells TSan of its barriers through a tool of its own.
test-threads: export TSAN_OPTIONS := ignore_noninstrumented_modules=1 halt_on_error=1
test-threads:
	@scripts/install-packages build sanitize
	cmake --preset threads $(for_sanitizers)
	cmake --build --preset threads
	OMP_TOOL_LIBRARIES="$$(clang++ -print-resource-dir)/../../libarcher.so" \
	  $(fixed_addresses) build-threads/tests/threads/test_threads

# From version 22 on, clang-tidy spends no time on checking the system's headers.
lint: configure
	@scripts/install-packages python lint
	@scripts/install-python "$(VENV)" package lint
	@scripts/install-conda "$(DEPS)/clang-tidy" clang-tools=22 clang-22 llvm-openmp=22
	$(configure) $(with_python)
	@clang-format --dry-run --Werror $(sources)
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/mypy"
	$(with_tidy) clang-tidy -quiet examples/*.c -- -Iinclude
	$(with_tidy) clang-tidy -quiet examples/*.cpp -- -Iinclude -std=c++20
	$(with_tidy) "$(VENV)/bin/python" scripts/tidy.py build

clean:
	rm -rf build build-arm build-macos build-sanitize build-threads build-toolkit build-web build-wheel dist .venv .venv-vllm
