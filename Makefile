# Short cuts over the CMake presets, which also install what is missing.
#
#   make          builds build/packdot
#   make demo     gets a small chat model, quantises it and streams an answer
#   make test     builds and runs every test
#   make test-arm cross-compiles the kernels for Arm, and tests them under qemu (Debian only)
#   make lint     checks formatting, and runs clang-tidy, ruff and mypy
#   make clean
#
#   CUDA=1, CUDA=0   with or without the CUDA back end (default: with it where there is a GPU)
#   ORACLES=1        also installs torch, transformers and diffusers (6 GB), for the tests against them
#   WERROR=1         treats warnings as errors

VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?

preset := $(if $(filter 1,$(CUDA)),cuda,$(if $(filter 0,$(CUDA)),cpu,default))
python_groups := test $(if $(filter 1,$(ORACLES)),oracles)
demo_file := build/$(notdir $(MODEL))-q4_k_m.gguf
sources = $(shell find cli include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build configure demo test test-arm lint clean
.NOTPARALLEL:

build: configure
	cmake --build --preset $(preset) --target packdot_cli

configure:
	@scripts/install-packages build
	cmake --preset $(preset) -DPACKDOT_WERROR=$(if $(filter 1,$(WERROR)),ON,OFF) --log-level=NOTICE

demo: build $(demo_file)
	build/packdot run $(demo_file) -p "$$PROMPT" -n 200 --temp 0
export PROMPT

$(demo_file): | build
	build/packdot quantize $(MODEL) $@ --type q4_k_m

test: configure
	cmake --build --preset $(preset)
	ctest --preset default --no-tests=error --progress
	@if scripts/install-python "$(VENV)" $(python_groups); then \
	  "$(VENV)/bin/pytest"; \
	else \
	  echo "Skipped the Python tests: their packages could not be installed." >&2; \
	  test "$$PACKDOT_REQUIRE_ALL" != 1; \
	fi

test-arm:
	scripts/test-arm -DPACKDOT_WERROR=$(if $(filter 1,$(WERROR)),ON,OFF)

lint: configure
	@scripts/install-packages lint
	@scripts/install-python "$(VENV)" lint
	@clang-format --dry-run --Werror $(sources)
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/mypy"
	run-clang-tidy -quiet -p build -j "$$(nproc)" '\.cpp$$'

clean:
	rm -rf build build-arm build-sanitize .venv
