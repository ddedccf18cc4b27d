"""A model that is run one block at a time, on weights that stay in its files."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lowcast._arrays import Array
from lowcast.checkpoint._explain import explained
from lowcast.checkpoint._forward import architecture, caches, gradients, outputs
from lowcast.checkpoint._forward.block import Block
from lowcast.checkpoint._forward.layer import BlockLayer, Watcher
from lowcast.checkpoint._forward.outputs import Outputs
from lowcast.checkpoint._forward.replay import Replayer
from lowcast.checkpoint._forward.store import Store
from lowcast.checkpoint._forward.stream import Stream
from lowcast.checkpoint._forward.trial import Route, find_route
from lowcast.checkpoint._forward.weights import Weights
from lowcast.checkpoint._source import Source


class NotByBlocksError(ValueError):
    """The model's code cannot be run a block at a time."""


def lazy_model(
    source: Source, device: str, dtype: torch.dtype, config: Any = None
) -> tuple[Any, Weights]:
    """The model as transformers builds it, and the owner of its weights."""
    with explained(f"{source.name}: cannot use the device {device!r}"):
        place = torch.zeros(1, device=device)
        place.cpu()
    config = config or _read_config(source)
    with explained(f"{source.name}: cannot build the model"):
        model = architecture.build(config, dtype)
        # Many encoders are published without the pooler, on which no hidden state depends.
        if hasattr(model, "pooler") and not any("pooler" in each.name for each in source.tensors):
            model.pooler = None
        return model, Weights(model, source, place.device)


def _read_config(source: Source) -> Any:
    return architecture.read_config(source.name, source.config_file.parent)


class BlockModel:
    """It is made from the configuration and the files' headers, and reads no weight for that.

    Args:
        runs_elsewhere: Only its pickled copies use the device, which this machine may lack.
        config: transformers' own, for a machine that lacks its file.

    Attributes:
        hidden_size: The width of the state that the blocks pass on.
        shared_layers: The names of the layers that more than one block runs.
    """

    def __init__(
        self,
        source: Source,
        *,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        runs_elsewhere: bool = False,
        config: Any = None,
    ) -> None:
        config = config or _read_config(source)
        self._name, self._remote = source.name, source.remote
        self._again = partial(
            BlockModel, source, device=device, dtype=dtype, config=copy.deepcopy(config)
        )
        self._shows_caches = False
        place = "cpu" if runs_elsewhere else device
        self._model, self._weights = lazy_model(source, place, dtype, config)
        self._route = self._checked_route(source.name)
        self._replayer = Replayer(self._model, self._weights, self._route)
        self._layers = [self._layers_of(name) for name in self._route.blocks]
        self.hidden_size = self._route.hidden_size
        uses = Counter(name for layers in self._layers for name in layers)
        self.shared_layers = frozenset(name for name, count in uses.items() if count > 1)
        if self._route.head:
            self._route.head.is_head = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _built_again, (self._again, self._shows_caches)

    @property
    def block_count(self) -> int:
        return len(self._route.blocks)

    @property
    def is_encoder(self) -> bool:
        """It has no language head."""
        return self._route.head is None

    @property
    def heads_with_scores(self) -> int:
        """The attention's heads, if its code holds a score for each pair of tokens, or else 0."""
        config = self._model.config.get_text_config()
        is_eager = config._attn_implementation == "eager"
        return int(getattr(config, "num_attention_heads", 0) or 0) if is_eager else 0

    @property
    def layers(self) -> dict[str, BlockLayer]:
        """Those of all blocks and those outside, in the order of the steps."""
        steps = zip(self._route.outside, [*self._layers, {}], strict=True)
        return {name: layer for before, own in steps for name, layer in (before | own).items()}

    def layer_names(self, index: int) -> list[str]:
        return list(self._layers[index])

    def linear_names(self) -> list[str]:
        return self._weights.linear_names()

    def watch_caches(self) -> dict[str, str]:
        """Turns `Watcher.cache` on. For each attention, it gives the one whose cache that reads."""
        self._shows_caches = True
        with explained(f"{self._name}: cannot quantize its KV cache"):
            return caches.watch_caches(self._model, self._weights)

    def send_back(
        self, batch: Array, store: Store, seed: int, on_gradients: gradients.OnGradients
    ) -> None:
        """Runs a batch through the whole model, and random signals back from its outputs."""

        def run(watcher: Watcher) -> Any:
            with self._weights.watched_by(watcher):
                return self._model(**architecture.inputs_for(self._model, batch))

        generator, has_head = torch.Generator().manual_seed(seed), not self.is_encoder
        with ExitStack() as hooks:
            hooks.callback(self._weights.free)
            for block in map(self._model.get_submodule, set(self._route.blocks)):
                hooks.enter_context(block.register_forward_hook(lambda *_: self._weights.free()))
            gradients.send_back(run, self._model, has_head, store, generator, on_gradients)

    def start(
        self, batches: Sequence[Array], store: Store, watcher: Watcher | None = None, first: int = 0
    ) -> Stream:
        """The stream before the first block. The watcher sees the layers that lead up to it."""
        self._keep_shards(0)
        stream = Stream(batches, store, self._model.device, first)
        for batch in range(len(batches)):
            self._replayer.lead_up(stream, batch, 0, watcher or Watcher())
        return stream

    def restore(
        self, batches: Sequence[Array], store: Store, folder: Path, first: int = 0
    ) -> Stream:
        stream = Stream(batches, store, self._model.device, first)
        stream.load(folder)
        return stream

    @contextmanager
    def block(self, index: int) -> Iterator[Block]:
        self._keep_shards(index)
        module = self._model.get_submodule(self._route.blocks[index])
        try:
            yield Block(index, module, self._layers[index], self._weights, self._replayer)
        finally:
            self._weights.free()

    def outputs(
        self, stream: Stream, batch: int, watcher: Watcher | None = None
    ) -> Iterator[Outputs]:
        """A batch's outputs, in pieces that depend only on its size and on the vocabulary's.

        The watcher sees each token once in each layer after the last block.
        """
        if stream.position != self.block_count:
            raise ValueError(f"the stream is before block {stream.position}, not at the end")
        run = partial(self._replayer.run, stream, batch, self.block_count)
        if head := self._route.head:
            targets = outputs.targets_of(self._model, stream.batches[batch])
            yield from outputs.logits(run, head, targets, watcher or Watcher())
        else:
            yield outputs.hidden_states(run, self._model, watcher or Watcher())

    def _keep_shards(self, index: int) -> None:
        """Of a model on the hub: those that this block needs, and meanwhile the next one's."""
        if self._remote:
            layers = (x for own in self._layers[index : index + 2] for x in own.values())
            self._remote.keep([*self._outer_shards, *(layer.stored.path for layer in layers)])

    @cached_property
    def _outer_shards(self) -> list[Path]:
        """Those of the embeddings and the head, which the way to any block may read."""
        blocks, entries = (
            tuple(f"{x}." for x in self._route.blocks),
            self._weights.inventory.entries,
        )
        used = (self._route.read | self._weights.multiplied) & entries.keys()
        origins = (entries[name].origin for name in sorted(used) if not name.startswith(blocks))
        return [x.path for each in origins if each for x in each.parts if len(x.shape) > 1]

    def _checked_route(self, name: str) -> Route:
        inventory = self._weights.inventory
        try:
            with explained(f"{name}: cannot run {type(self._model).__name__} a block at a time"):
                route = find_route(self._model, self._weights)
        except ValueError as error:
            raise NotByBlocksError(str(error)) from error
        # The trial ran only some of the experts.
        blocks = tuple(f"{block}." for block in route.blocks)
        experts = (key for key in inventory.entries if "expert" in key and key.startswith(blocks))
        inventory.require(route.read.union(self._weights.multiplied, experts))
        return route

    def _layers_of(self, block: str) -> dict[str, BlockLayer]:
        """Not those that the model reads in some other way than by a product."""
        bypassed = self._route.read - self._weights.multiplied
        keys = (
            f"{path}.{leaf}"
            for path, module in self._model.get_submodule(block).named_modules(prefix=block)
            if not isinstance(module, nn.Embedding)
            for leaf in module._parameters
        )
        return {
            layer.name: layer
            for key in keys
            if key in self._weights.inventory.entries and key not in bypassed
            for layer in self._weights.layers_in(key)
        }


def _built_again(build: Callable[[], BlockModel], shows_caches: bool) -> BlockModel:
    model = build()
    if shows_caches:
        model.watch_caches()
    return model
