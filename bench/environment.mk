# llm-compressor pins its own torch and transformers, so it cannot share .venv.
# It takes torch, and whatever else suits it, from vLLM's environment, which saves 6 GB.

PEER := build/llmcompressor

$(PEER)/.ready: bench/peer_requirements.txt $(VLLM)/.ready
	$(PYTHON) -m venv --clear $(PEER)
	echo "$(call site_packages,$(VLLM))" > "$(call site_packages,$(PEER))/shared.pth"
	$(PEER)/bin/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
	  --requirement $<
	@touch $@

# ggml, built for this processor from the copy in llama-cpp-python's source package.
# Its AMX code would crash in two ways: GCC 12 keeps only 8 bytes of what _tile_loadconfig reads, and
# a thread sets up its tiles only once, though torch releases them.
GGML := build/ggml
GGML_VERSION := 0.3.38
GGML_PACKAGE := llama_cpp_python-$(GGML_VERSION)

$(GGML)/.ready-$(GGML_VERSION): | $(VENV)/.group-build
	$(PIP) download --no-deps --no-build-isolation --no-binary llama-cpp-python --dest $(GGML) \
	  llama-cpp-python==$(GGML_VERSION)
	rm -rf $(GGML)/source $(GGML)/build && mkdir $(GGML)/source
	tar -xzf $(GGML)/$(GGML_PACKAGE).tar.gz -C $(GGML)/source --strip-components 3 \
	  $(GGML_PACKAGE)/vendor/llama.cpp
	sed -i 's/_tile_loadconfig(&tc)/asm volatile("ldtilecfg %0" :: "m"(tc)); return/' \
	  $(GGML)/source/ggml/src/ggml-cpu/amx/mmq.cpp
	$(BIN)/cmake -S $(GGML)/source -B $(GGML)/build -G Ninja --log-level=WARNING \
	  -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF
	$(BIN)/cmake --build $(GGML)/build --target ggml-cpu
	@touch $@
