"""Runs a model to its outputs, by blocks and whole."""

import torch

from lowcast._files.model_files import open_model
from lowcast.checkpoint._forward.block import Watcher
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._source import read_source


def open_source(folder):
    return read_source(str(folder), open_model(str(folder)))


def outputs_of(model, batches, folder, watcher=None, budget=1 << 30):
    """For each batch, a row for each token."""
    watcher = watcher or Watcher()
    return finish(model, model.start(batches, Store(folder, budget), watcher), watcher)


def finish(model, stream, watcher):
    for index in range(stream.position, model.block_count):
        with model.block(index) as block:
            block.advance(stream, watcher)
    return [
        torch.cat([piece.values for piece in model.outputs(stream, batch, watcher)])
        for batch in range(len(stream))
    ]


@torch.no_grad()
def whole_outputs(model, batch):
    tokens = torch.tensor(batch).long()
    if model.config.is_encoder_decoder:
        return model(input_ids=tokens, labels=tokens).logits.flatten(0, 1)
    return model(input_ids=tokens)[0].flatten(0, 1)
