PYTHON ?= python3
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
CLANG_FORMAT ?= clang-format-22
# With the standard library and the omp.h of the compiler that builds.
GCC_FOLDER = $(dir $(shell $(CXX) -print-libgcc-file-name))
CLANG_TIDY ?= clang-tidy-22 --quiet --extra-arg=--gcc-install-dir=$(GCC_FOLDER) \
  --extra-arg=-idirafter$(GCC_FOLDER)include
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

SOURCES := CMakeLists.txt $(shell find include src python -type f -not -name '*.pyc')
CXX_FILES = $(shell git ls-files '*.h' '*.cpp' '*.cuh' '*.cu')
CPU_TESTS := $(patsubst %,tests/python/test_%.py,attention byte_linear cpu dense invariance linear)

.PHONY: all demo test test-programs test-install test-sanitized lint format clean

all: build/installed

demo: all
	$(BIN)/nybble generate $(DEMO_MODEL) --quantize w4a16 --prompt "Why is the sky blue?"

test: test-programs test-install test-sanitized .venv/group-test
	build/tests/cpp/nybble_tests --gtest_brief=1
	NYBBLE_BACKEND=portable build/tests/cpp/nybble_tests --gtest_brief=1 --gtest_filter='*/gpu:Gpu.*'
	NYBBLE_BACKEND=portable $(BIN)/pytest --quiet -m gpu
	for set in avx2 plain; do \
	  NYBBLE_CPU=$$set $(BIN)/pytest --quiet -m 'not gpu' $(CPU_TESTS) || exit; \
	done
	$(BIN)/pytest

lint: test-programs .venv/group-lint
	$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	sed -n 's/.*"file": "\(.*\.cpp\)".*/\1/p' build/compile_commands.json | grep -v /_deps/ | \
	  xargs -d '\n' -P "$$(nproc)" -n 1 $(CLANG_TIDY) -p build
	$(CLANG_TIDY) examples/linear/main.cpp -- -std=c++20 -Iinclude

format: .venv/group-lint
	$(CLANG_FORMAT) -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

clean:
	rm -rf build

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	touch $@

.venv/group-%: pyproject.toml .venv/created
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

build/installed: .venv/group-build $(SOURCES)
	$(BIN)/python -m pip install --no-build-isolation --quiet --editable .
	touch $@

test-programs: build/installed
	$(BIN)/cmake -S . -B build -DNYBBLE_BUILD_TESTS=ON -DNYBBLE_BUILD_BENCHMARKS=ON --log-level=WARNING
	$(BIN)/cmake --build build --target all nybble_tests

# Runs the C++ tests on the CPU under ASan and UBSan.
test-sanitized: .venv/group-build
	$(BIN)/cmake -S . -B build/sanitized -G Ninja -DNYBBLE_CUDA=OFF -DNYBBLE_BUILD_TESTS=ON \
	  -DCMAKE_BUILD_TYPE=None --log-level=WARNING \
	  -DCMAKE_CXX_FLAGS='-O1 -fsanitize=address,undefined -fno-sanitize-recover=all'
	$(BIN)/cmake --build build/sanitized --target nybble_tests
	for set in '' avx2 plain; do \
	  NYBBLE_CPU=$$set build/sanitized/tests/cpp/nybble_tests --gtest_brief=1 || exit; \
	done

# Builds the example from nybble's sources without nvcc, installs nybble, and builds it against that.
test-install: .venv/group-build
	$(BIN)/cmake -S examples/linear -B build/fetched -G Ninja --log-level=WARNING \
	  -DNYBBLE_CUDA=OFF -DFETCHCONTENT_TRY_FIND_PACKAGE_MODE=NEVER
	$(BIN)/cmake --build build/fetched
	$(BIN)/cmake --install build/fetched --prefix build/prefix >/dev/null
	$(BIN)/cmake -S examples/linear -B build/example -G Ninja --log-level=WARNING \
	  -DCMAKE_PREFIX_PATH="$(CURDIR)/build/prefix" -DCMAKE_REQUIRE_FIND_PACKAGE_nybble=ON
	$(BIN)/cmake --build build/example
	for folder in fetched example; do \
	  test "$$(build/$$folder/linear | xargs)" = "0 128 256 512" || exit; \
	done
