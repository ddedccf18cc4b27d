"""The environment that vLLM must find when it is imported: no GPU, no network, no statistics."""

import os
import sys
from pathlib import Path


def apply():
    # The packages were installed uncompiled, and compiling them takes most of a start.
    sys.dont_write_bytecode = False
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_PLUGINS="",
        VLLM_CACHE_ROOT=str(Path(sys.prefix, "cache")),
        VLLM_CONFIG_ROOT=str(Path(sys.prefix, "config")),
        CUDA_VISIBLE_DEVICES="",
        TORCHDYNAMO_DISABLE="1",
        OMP_NUM_THREADS="1",
        TQDM_DISABLE="1",
    )
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
