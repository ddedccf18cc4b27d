"""Converts a model as if with --data, but with scales that are made up, and no text or fitting.

Each fused set gets scales of its own, so that one in the wrong place shows.
"""

import zlib
from unittest import mock

from lowcast import checkpoint
from lowcast._models import roles
from lowcast.checkpoint import _convert, _global_scales, _kv_cache
from lowcast.checkpoint._run import measuring

DATA = "made up"


def quantize(source, destination, **options):
    with (
        mock.patch.object(measuring, "measure", _measure),
        mock.patch.object(_global_scales, "of_inputs", _of_inputs),
        mock.patch.object(_convert, "_fitter", _Fitter),
    ):
        return checkpoint.quantize(source, destination, **options)


def attentions(modules):
    """Those that take the scales of a cache, which latent attention does not."""
    if any("kv_a_proj" in name for name in modules):
        return []
    with_queries = (name for name in modules if f"{name}.weight".endswith(_kv_cache.QUERY_WEIGHTS))
    return [name.rpartition(".")[0] for name in with_queries]


class _Fitter:
    def __init__(self, text, options, destination, make_plan, on_block):
        self._options, self._make_plan = options, make_plan

    def prepare(self, plan, folder, runner):
        return plan.report

    def fit(self, plan, source_identity):
        source = plan.source
        if self._options.kv_cache:
            caches = {
                name: _kv_cache.CacheScales(
                    *(_kv_cache.scale_for(_amax(name + part), source.dtype) for part in "kv")
                )
                for name in attentions(plan.layers())
            }
            source = _kv_cache.with_scales(source, caches)
        return self._make_plan(source, self._options), ""


def _amax(key):
    return 32 + zlib.crc32(key.encode()) % 32


def _power(key):
    return 2.0 ** (zlib.crc32(key.encode()) % 4)


def _measure(sets, own=measuring.measure):
    return {key: scale * _power(key) for key, scale in own(sets).items()}


def _of_inputs(found):
    return {module: _power(roles.fusion_key(module)) / 64 for module in found}
