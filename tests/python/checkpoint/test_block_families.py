"""Popular families, run a block at a time, against the whole model in transformers."""

from collections import defaultdict

import pytest
import torch

from block_runs import open_source, outputs_of, whole_outputs
from lowcast import checkpoint
from lowcast.checkpoint._forward.block import Watcher
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.store import Store
from text_models import FAMILIES, random_batches, save_model

BATCHES = random_batches((2, 19), (1, 7))
WITH_EXPERTS = (
    *("gemma4", "mixtral", "qwen3_moe", "granitemoe", "deepseek_v3", "gpt_oss", "llama4"),
    *("qwen3_next", "jamba", "nemotron_h"),
)


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model_class = type(save_model(request.param, folder))
    return request.param, folder, model_class, BlockModel(open_source(folder))


class Recorder(Watcher):
    def __init__(self, routes=None, noise=0.0):
        self.inputs, self.routes = defaultdict(list), {}
        self.repeated, self.noise = routes or {}, noise

    def product(self, layer, x):
        self.inputs[layer.name].append(x)
        y = torch.nn.functional.linear(x, layer.weight, layer.bias)
        return y + self.noise * torch.randn_like(y)

    def route(self, router, output):
        self.routes[router] = output
        return self.repeated.get(router, output)


def test_the_outputs_are_the_whole_models(saved, tmp_path):
    _, folder, model_class, model = saved
    whole = model_class.from_pretrained(folder)
    for ours, batch in zip(outputs_of(model, BATCHES, tmp_path), BATCHES, strict=True):
        torch.testing.assert_close(ours, whole_outputs(whole, batch), rtol=1e-4, atol=2e-5)


def test_the_watcher_has_every_product_of_the_plan(saved, tmp_path):
    family, folder, _, model = saved
    watcher = Recorder()
    watched = outputs_of(model, BATCHES, tmp_path, watcher)
    torch.testing.assert_close(watched, outputs_of(model, BATCHES, tmp_path))
    in_blocks = {name for index in range(model.block_count) for name in model.layer_names(index)}
    if family == "gpt2":  # The converter refuses its Conv1D layers.
        assert len(in_blocks & watcher.inputs.keys()) == 12
        return
    report = checkpoint.quantize(
        folder, tmp_path / "a", scheme="w8a8", loader="lowcast", dry_run=True
    )
    planned = {layer.name: layer.shape for layer in report.layers}
    assert planned.keys() <= in_blocks
    # So few tokens may pass an expert by. The next test counts those that experts get.
    assert all(model.layers[name].is_expert for name in planned.keys() - watcher.inputs.keys())
    assert planned == {name: model.layers[name].shape for name in planned}


def test_a_repeated_routing_gives_experts_the_same_tokens(saved, tmp_path):
    family, _, _, model = saved
    experts = {name for name, layer in model.layers.items() if layer.is_expert}
    assert bool(experts) == (family in WITH_EXPERTS)
    stream = model.start(BATCHES, Store(tmp_path, 1 << 30))
    torch.manual_seed(0)
    for index in range(model.block_count if experts else 0):
        with model.block(index) as block:
            first = Recorder()
            block.run(stream, 0, first)
            repeated, free = Recorder(first.routes, noise=1.0), Recorder(noise=1.0)
            block.run(stream, 0, repeated)
            block.run(stream, 0, free)
            block.advance(stream, Watcher())
        counts = [
            {name: [len(x) for x in each.inputs[name]] for name in experts & block.layers.keys()}
            for each in (first, repeated, free)
        ]
        assert counts[0] == counts[1]
        if counts[0]:
            assert counts[0] != counts[2]
            downs = [name for name in counts[0] if name.endswith(("down_proj", "w2"))]
            assert sum(sum(counts[0][name]) for name in downs) == 2 * BATCHES[0].size
