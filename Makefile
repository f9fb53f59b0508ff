# Each target installs what it lacks, then calls CMake. docs/testing.md has the details.
#   PRESET       release (in build/), dev, cpu-only, sanitizers or thread-sanitizer (in build-PRESET/)
#   CMAKE_FLAGS  extra options for configuring, such as -DTESSERA_WERROR=ON
#   PREFIX       where install puts things
#   FUZZ_SECONDS how long fuzz runs each reader
#   JOBS         how many cores test keeps busy
#   RANKS        how many processes test-multi-gpu starts; cases that need more are skipped
#   ORACLE_PYTHON an interpreter that has the packages of tests/oracle/requirements.txt, so that test-oracle installs none

SHELL := bash
PRESET ?= release
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 600
JOBS ?= $(shell nproc)
BUILD := $(if $(filter release,$(PRESET)),build,build-$(PRESET))

# Without root, tools/dev/setup puts a conda environment here.
export PATH := $(CURDIR)/build/env/bin:$(PATH)
export CMAKE_PREFIX_PATH := $(CURDIR)/build/env:$(CURDIR)/build/deps$(if $(CMAKE_PREFIX_PATH),:$(CMAKE_PREFIX_PATH))

.NOTPARALLEL:
.PHONY: build install package gpu-bundle docs fuzz demo test test-slow test-gpu test-multi-gpu test-oracle lint format clean configure everything

build: configure
	cmake --build --preset $(PRESET) --target tessera_cli

# The shell leaves the ~ of PREFIX=~/.local alone.
install: build
	cmake --install $(BUILD) --prefix "$(if $(filter ~/%,$(firstword $(PREFIX))),$(HOME)$(subst ~/,/,$(PREFIX)),$(PREFIX))"

package:
	$(MAKE) build PRESET=package
	cd build-package && cpack

gpu-bundle:
	$(MAKE) everything PRESET=gpu-bundle CMAKE_FLAGS='$(filter-out -DCMAKE_CUDA_ARCHITECTURES=% -DTESSERA_CPU_ARCH=%,$(CMAKE_FLAGS))'
	python3 tools/bundle/pack.py build-gpu-bundle build-gpu-bundle/tessera-gpu-bundle.tar.gz

docs:
	@tools/dev/setup docs
	$(MAKE) configure
	cmake --build --preset $(PRESET) --target tessera_reference

fuzz: build
	@tools/dev/setup fuzz
	CXX=clang++-22 cmake -S tests/fuzz -B build-fuzz -G Ninja -DTESSERA_LIBRARY="$(CURDIR)/$(BUILD)/lib/libtessera.so"
	cmake --build build-fuzz
	tests/fuzz/run build-fuzz $(FUZZ_SECONDS)

demo: build
	@tools/dev/demo $(BUILD)/bin/tessera

test: everything
	@tools/dev/setup test
	ctest --preset $(PRESET) --parallel $(JOBS)

# The dev preset shows that each source includes what it needs, which a batch can hide.
test-slow: everything
	$(MAKE) everything PRESET=dev CMAKE_FLAGS='$(filter-out -DTESSERA_REQUIRE_CUDA=%,$(CMAKE_FLAGS))'
	@tools/dev/setup launchers
	ctest --preset $(PRESET) --build-config Slow --label-regex slow --timeout 14400

test-gpu: everything
	ctest --preset $(PRESET) --label-regex gpu
	@! grep -qr 'no usable GPU' $(BUILD)/tests/reports || { echo 'No usable GPU; see $(BUILD)/bin/tessera info'; exit 1; }

test-multi-gpu: everything
	TESSERA_TEST_RANKS=$(RANKS) ctest --preset $(PRESET) --build-config Nccl --label-regex nccl --timeout 14400

test-oracle: everything
	$(if $(ORACLE_PYTHON),,@tools/dev/setup oracle)
	cmake --build --preset $(PRESET) --target opinfo_runner formats_runner lora_runner pretrained_runner tokenizer_runner
	tests/oracle/run $(BUILD) $(or $(ORACLE_PYTHON),build/oracle/bin/python)

lint: configure
	@tools/dev/lint --build $(BUILD)

format:
	@tools/dev/lint --format

clean:
	rm -rf build build-dev build-cpu-only build-sanitizers build-thread-sanitizer build-package build-gpu-bundle build-fuzz

configure:
	@tools/dev/setup build $(if $(filter release package gpu-bundle,$(PRESET)),cuda)
	cmake --preset $(PRESET) $(CMAKE_FLAGS)

everything: configure
	cmake --build --preset $(PRESET)
