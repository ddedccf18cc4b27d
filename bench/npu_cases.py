"""distilgpt2 on the stand-in device, beside the CPU. Run it last: the stand-in stays installed."""

import copy
import functools
from collections.abc import Iterator

import torch

import lowcast.npu
from limit import Limits
from timing import Result, race


def npu(_: Limits) -> Iterator[Result]:
    lowcast.npu.install()
    # transformers looks for the device once, so it comes second.
    from transformers import AutoModelForCausalLM

    on_cpu = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
    # A copy for each side, so that neither runs from the mapped file.
    on_npu, on_cpu = copy.deepcopy(on_cpu).to("npu"), copy.deepcopy(on_cpu)
    for length in (1, 16, 128):
        tokens = torch.arange(length)[None]
        ours, theirs = functools.partial(on_npu, tokens.npu()), functools.partial(on_cpu, tokens)
        torch.testing.assert_close(ours().logits.cpu(), theirs().logits, rtol=0, atol=0)
        work = f"distilgpt2 forward on npu, 1x{length} tokens"
        yield race(work, ours, "cpu", theirs)
