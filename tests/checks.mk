# The C++ tests under other compilers, sanitizers, Highway versions and processors; the fuzzers;
# and the installs. Each has a build folder of its own.

CLANG ?= clang++
FUZZ_SECONDS ?= 300
CPUS := $(shell getconf _NPROCESSORS_ONLN)
# Scope checks on every inlined vector would double the time that the kernels take to compile.
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
  -fno-sanitize-address-use-after-scope
instrumented = -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1 $(1)'

# $(call build_variant,FOLDER,TARGET,CMAKE ARGUMENTS)
define build_variant
	$(BIN)/cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DLOWCAST_BUILD_TESTS=ON \
	  -DLOWCAST_CUDA=OFF $(3)
	$(BIN)/cmake --build build/$(1) --target $(2)
endef

# $(call run_tests,PROGRAM): a share of the tests on each processor. Intel's tuning reaches the most
# code, on any processor.
run_tests = seq 0 $$(($(CPUS) - 1)) | xargs -P $(CPUS) -I {} \
  env GTEST_TOTAL_SHARDS=$(CPUS) GTEST_SHARD_INDEX={} LOWCAST_TUNING=intel $(1) --gtest_brief=1

# $(call test_variant,CMAKE ARGUMENTS,COMMAND PREFIX)
define test_variant
	$(call build_variant,$@,lowcast_tests,$(1))
	$(call run_tests,$(2) build/$@/tests/cpp/lowcast_tests)
endef

VARIANTS := test-sanitizers test-threads test-clang test-highway-1.0.3 test-highway-1.4 \
  test-arm test-amx
.PHONY: $(VARIANTS) test-faults fuzz fuzz-files test-install
$(VARIANTS) test-faults fuzz: $(VENV)/.group-build

test-sanitizers:
	$(call test_variant,$(call instrumented,$(SANITIZERS)))

# The pool starts new threads in the child of a fork, which ThreadSanitizer must be told to allow.
test-threads:
	$(call test_variant,$(call instrumented,-fsanitize=thread),TSAN_OPTIONS=die_after_fork=0)

test-clang:
	$(call test_variant,-DCMAKE_CXX_COMPILER=$(CLANG))

test-highway-1.0.3 test-highway-1.4: test-%: build/%/usr
	$(call test_variant,-DCMAKE_PREFIX_PATH=$(CURDIR)/build/$*/usr)

build/highway-1.0.3/usr:
	mkdir -p $(@D) && cd $(@D) && apt-get download 'libhwy-dev=1.0.3*' 'libhwy1=1.0.3*'
	for package in $(@D)/*.deb; do dpkg-deb --extract $$package $(@D); done

build/highway-1.4/usr:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge 'libhwy=1.4'

# QEMU cannot start a copy of the program, and aborts when the child of a fork starts a thread.
test-arm: export GTEST_FILTER = -Settings.*Environment*:Threads.*AfterAFork*
test-arm:
	$(call test_variant,--toolchain $(CURDIR)/cmake/aarch64.cmake,qemu-aarch64 -L /usr/aarch64-linux-gnu)

# The emulation is plain C++, so the sanitizers see what it reads, as they cannot with the assembly.
test-amx: export GTEST_FILTER = *Linear.*:IntMm.*:RandomCalls.*:Scratch.*
test-amx:
	@grep -q avx512_vbmi2 /proc/cpuinfo || { echo "test-amx needs a processor with AVX3_DL"; exit 1; }
	$(call test_variant,$(call instrumented,$(SANITIZERS) -iquote $(CURDIR)/tests/cpp/emulated_amx))

test-faults:
	LOWCAST_TUNING=intel $(BIN)/python tests/plant_faults.py build/$@

fuzz:
	$(call build_variant,$@,lowcast_fuzzer,-DCMAKE_CXX_COMPILER=$(CLANG) \
	  $(call instrumented,$(SANITIZERS) -fsanitize=fuzzer-no-link))
	mkdir -p build/$@/corpus
	cd build/$@ && for tuning in intel generic; do LOWCAST_TUNING=$$tuning tests/cpp/lowcast_fuzzer \
	  -max_len=64 -len_control=0 -max_total_time=$$(($(FUZZ_SECONDS) / 2)) corpus || exit; done

fuzz-files: $(VENV)/.group-fuzz $(VENV)/.lowcast
	mkdir -p build/$@/corpus
	cd build/$@ && PYTHONPATH=$(CURDIR)/tests/python/common $(CURDIR)/$(BIN)/python \
	  $(CURDIR)/tests/fuzz/files.py corpus -max_total_time=$(FUZZ_SECONDS)

test-install: $(VENV)/.group-build $(VENV)/.group-install
	$(BIN)/pytest tests/install
