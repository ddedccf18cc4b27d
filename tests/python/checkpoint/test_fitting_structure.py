"""What probes find of a block: its stages, its residual writes, and what can be rescaled."""

import pytest
import torch

from block_runs import open_source
from lowcast.checkpoint._fitting.feeders import Norm, find_feeders
from lowcast.checkpoint._fitting.probe import Probe
from lowcast.checkpoint._fitting.stages import find_stages
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._schemes import SCHEMES
from text_models import FAMILIES, random_batches, save_model


def short(layer):
    return layer.name.rpartition(".")[2].removesuffix("_proj")


@pytest.fixture
def structure(tmp_path):
    @torch.no_grad()
    def find(family, scheme="w4a16", ignore=("gate",), **config):
        save_model(family, tmp_path / "model", **config)
        source = open_source(tmp_path / "model")
        model = BlockModel(source)
        sample = model.start(random_batches((1, 20)), Store(tmp_path / "store", 1 << 30))
        with model.block(0) as block:
            planned = {
                name: PlannedLayer(layer.stored, SCHEMES[scheme], source.dtype)
                for name, layer in block.layers.items()
                if name.rpartition(".")[2] not in ignore
            }
            probe = Probe(block, sample)
            stages = find_stages(probe, planned)
            feeders = find_feeders(probe, stages, planned, stages)
        return stages, {
            short(stage.first): f"norm+{each.offset}"
            if isinstance(each, Norm)
            else short(each.layer)
            for stage, each in feeders.items()
        }

    return find


@pytest.mark.parametrize(
    ("family", "sets"),
    [
        ("llama", ["q k v", "o", "gate up", "down"]),
        ("cohere", ["q k v", "o", "gate up", "down"]),
        ("gpt2", ["c_attn", "c", "c_fc", "c"]),
        ("mixtral", ["q k v", "o", "w1 w3", "w2"]),
    ],
)
def test_layers_that_share_an_input_are_one_stage_in_the_order_of_running(structure, family, sets):
    stages, _ = structure(family)
    assert [" ".join(map(short, stage.sets[0])) for stage in stages] == sets
    assert [len(stage.sets) for stage in stages] == [1, 1, *2 * [4 if family == "mixtral" else 1]]
    assert [stage.outlet for stage in stages] == [stages[1].first.name, None, None, None]


@pytest.mark.parametrize(
    ("family", "writers"),
    [
        ("llama", ["o", "down"]),
        ("gpt_neox", ["dense", "dense_4h_to_h"]),
        ("bert", ["dense", "dense"]),
        ("mixtral", ["o"]),
        ("gemma2", []),
        ("granite", []),
    ],
)
def test_only_a_plain_sum_is_a_write_to_the_residual_stream(structure, family, writers):
    stages, _ = structure(family)
    assert [short(stage.first) for stage in stages if stage.sum_reader] == writers


@pytest.mark.parametrize(
    ("family", "options", "feeders"),
    [
        ("llama", {}, {"q": "norm+0", "o": "v", "gate": "norm+0", "down": "up"}),
        ("gemma2", {}, {"q": "norm+1", "o": "v", "gate": "norm+1", "down": "up"}),
        # A float layer, a router, the other branch or the residual stream reads the norm too.
        ("llama", {"ignore": ("k_proj", "up_proj")}, {"o": "v"}),
        ("mixtral", {}, {"q": "norm+0", "o": "v"}),
        ("cohere", {}, {"o": "v", "down": "up"}),
        ("bert", {}, {"dense": "value"}),
        # Scales that are powers of two cannot take a factor.
        ("llama", {"scheme": "mxfp4"}, {"q": "norm+0", "gate": "norm+0"}),
    ],
)
def test_a_feeder_must_change_nothing_but_its_columns(structure, family, options, feeders):
    assert structure(family, **options)[1] == feeders


@pytest.mark.parametrize(("limit", "feeders"), [(None, {"o": "v"}), (8.0, {})])
def test_no_factor_crosses_a_clamp(structure, monkeypatch, limit, feeders):
    monkeypatch.setitem(FAMILIES, "olmo", ("OlmoForCausalLM", FAMILIES["phi3"][1]))
    assert structure("olmo", clip_qkv=limit)[1] == feeders | {"down": "up"}
