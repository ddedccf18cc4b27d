# llm-compressor pins its own torch and transformers, so it cannot share .venv.
# It takes torch, and whatever else suits it, from vLLM's environment, which saves 6 GB.

PEER := build/llmcompressor

$(PEER)/.ready: bench/peer_requirements.txt $(VLLM)/.ready
	$(PYTHON) -m venv --clear $(PEER)
	echo "$(call site_packages,$(VLLM))" > "$(call site_packages,$(PEER))/shared.pth"
	$(PEER)/bin/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
	  --requirement $<
	@touch $@
