"""The settings of a process that tries many tiny models."""

import gc
import resource
import warnings

import torch
import transformers

import lowcast


def prepare():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    # The models are too small to share among threads.
    torch.set_num_threads(1)
    lowcast.set_num_threads(1)
    gc.freeze()  # Or each collection would walk all of torch and transformers.
    gc.set_threshold(100_000)
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, resource.RLIM_INFINITY))
