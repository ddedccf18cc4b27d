# The loaders that cannot share .venv, because they pin their own torch and transformers.
# vLLM's takes 7 GB and needs Python 3.11 or later on x86-64 Linux, but no GPU.

VLLM := build/vllm
VLLM_ASCEND := build/vllm-ascend
# Few of these packages' modules are ever imported, so none is compiled ahead.
INSTALL_PINNED := install --quiet --disable-pip-version-check --no-deps --no-compile --requirement
site_packages = $$($(1)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

$(VLLM)/.ready: tests/loaders/vllm_requirements.txt
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python -m pip $(INSTALL_PINNED) $<
	@touch $@

# It takes torch and all else that it does not hold from vLLM's environment.
$(VLLM_ASCEND)/.ready: tests/loaders/vllm_ascend_requirements.txt $(VLLM)/.ready
	$(PYTHON) -m venv --without-pip $(VLLM_ASCEND)
	echo "$(call site_packages,$(VLLM))" > "$(call site_packages,$(VLLM_ASCEND))/shared.pth"
	$(VLLM_ASCEND)/bin/python -m pip $(INSTALL_PINNED) $<
	@touch $@
