"""Quantized checkpoints that lowcast cannot read, or whose files disagree with each other."""

import itertools
import json
import re

import numpy as np
import pytest

from checkpoint_files import DOWN_PROJ, weights, write_model
from foreign_checkpoints import (
    awq,
    compressed_integers,
    compressed_nvfp4,
    encoded,
    gptq,
    modelopt_fp8,
    modelopt_nvfp4,
    write_foreign,
)
from lowcast._files.model_files import open_model
from lowcast.checkpoint import dequantize, quantize
from lowcast.checkpoint._source import read_source


def assert_refused(source, words):
    for convert in (dequantize, lambda *folders: quantize(*folders, "w4a16")):
        with pytest.raises(ValueError, match=re.escape(words)) as caught:
            convert(source, source.with_name("out"))
        assert str(source) in str(caught.value)
        assert "\n" not in str(caught.value)
    assert list(source.parent.iterdir()) == [source]


def with_weights(layout, **changes):
    (group,) = layout[1]["config_groups"].values()
    return {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *(
            ({"quant_method": method}, f"the method {method!r}; lowcast reads float, ")
            for method in ("bitsandbytes", "exl2", "exl3", "hqq", "quanto", "torchao", "gguf")
        ),
        ({"load_in_4bit": True}, "the method 'bitsandbytes'"),
        ({"bits": 4, "group_size": 64}, "the method 'mlx'"),
        ({"other": 1}, "no quant_method"),
        ("gptq", "must be an object"),
    ],
)
def test_other_methods_are_named(tmp_path, settings, words):
    write_foreign(tmp_path / "source", (gptq()[0], settings))
    assert_refused(tmp_path / "source", words)


@pytest.mark.parametrize(
    ("layout", "changes", "words"),
    [
        (gptq(), {"checkpoint_format": "marlin"}, "GPTQ with the checkpoint_format 'marlin'"),
        (gptq(), {"is_marlin_format": True}, "'marlin'"),
        (gptq(), {"checkpoint_format": "gptq_p"}, "'gptq_p'"),
        (gptq(), {"rotation": "hadamard"}, "the setting 'rotation'"),
        (gptq(), {"bits": 5}, "with 5 bits"),
        (gptq(), {"bits": "4"}, "must be a whole number, got '4'"),
        (gptq(), {"group_size": 0}, "must be positive or -1"),
        (gptq(), {"bits": 8}, "does not fit GPTQ at 8 bits, group size 32"),
        (gptq(), {"group_size": 64}, "does not fit GPTQ at 4 bits, group size 64"),
        (gptq(), {"checkpoint_format": "gptq_v2"}, "has zero points off the middle"),
        (gptq(sym=False), {"sym": True}, "has zero points off the middle"),
        (awq(), {"version": "gemv"}, "AWQ with the version 'gemv'"),
        (awq(), {"backend": "llm-awq"}, "the backend 'llm-awq'"),
        (awq(), {"quant_method": "gptq"}, "does not fit GPTQ"),
        (gptq(), {"quant_method": "awq", "checkpoint_format": None}, "does not fit AWQ"),
        (modelopt_nvfp4(), {"quant_algo": "W4A8_AWQ"}, "ModelOpt with the quant_algo 'W4A8_AWQ'"),
        (modelopt_nvfp4(), {"quant_algo": "FP8"}, "which the quant_algo FP8 does not store"),
        (modelopt_nvfp4(), {"quant_algo": "MIXED_PRECISION"}, "no table of quantized_layers"),
        (modelopt_nvfp4(), {"quant_algo": None}, "the settings no quant_algo"),
        (compressed_integers(), {"format": "marlin-24"}, "the format 'marlin-24'"),
        (compressed_integers(), {"format": "lut-b"}, "the format 'lut-b'"),
        (
            compressed_integers(),
            {"sparsity_config": {"format": "sparse-bitmask"}},
            "sparse-bitmask",
        ),
        (compressed_integers(), {"config_groups": {}}, "which no config group stores"),
        (
            layout := compressed_integers(8, -1),
            with_weights(layout, num_bits=4),
            "weight_shape' should hold",
        ),
        (
            layout := compressed_integers(8, packed=False),
            with_weights(layout, num_bits=4),
            "do not fit 4 bits",
        ),
        (
            layout := compressed_integers(symmetric=False),
            with_weights(layout, symmetric=True),
            "said to be symmetric",
        ),
    ],
)
def test_settings_that_do_not_fit(tmp_path, layout, changes, words):
    write_foreign(tmp_path / "source", (layout[0], layout[1] | changes))
    assert_refused(tmp_path / "source", words)


@pytest.mark.parametrize(
    ("layout", "key", "change", "words"),
    [
        (gptq(), "qzeros", None, "qzeros' is missing"),
        (gptq(), "qweight", None, "has no quantized weight"),
        (gptq(shuffled=True), "g_idx", None, "desc_act is set, but"),
        (gptq(), "g_idx", lambda x: x + 1, "does not put 32 columns in each group"),
        (gptq(), "g_idx", np.float32, "must hold the groups of 256 columns"),
        (gptq(), "scales", lambda x: x * np.float16("nan"), "NaN or Inf"),
        (gptq(), "scales", np.ravel, "must be a matrix"),
        (awq(), "scales", np.int32, "must be floats"),
        (awq(), "qzeros", lambda x: x[1:], "does not fit AWQ"),
        (modelopt_nvfp4(), "weight_scale_2", None, "has need of"),
        (modelopt_nvfp4(), "weight_scale_2", np.zeros_like, "must be positive and finite"),
        (modelopt_nvfp4(), "weight_scale", None, "its scale, or the config"),
        (compressed_nvfp4(), "weight_global_scale", None, "has no weight_global_scale"),
        (compressed_nvfp4(), "weight_global_scale", np.zeros_like, "must be positive and finite"),
        (compressed_nvfp4(), "weight_global_scale", lambda x: x.repeat(3), "must hold 1 float"),
        (compressed_integers(symmetric=False), "weight_zero_point", None, "has no weight_zero"),
        (compressed_integers(symmetric=False), "weight_zero_point", np.transpose, "of [16, 8]"),
    ],
)
def test_a_damaged_layer(tmp_path, layout, key, change, words):
    stored, _ = encoded(layout[0])
    part = stored.pop(name := f"{DOWN_PROJ}.{key}")
    if change:
        stored[name] = np.array(change(part), order="C")
    assert_refused(write_model(tmp_path / "source", stored, quantization_config=layout[1]), words)


def test_a_gguf_file_is_named(tmp_path):
    (source := tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(100))
    assert_refused(source, "GGUF files are not read")


def test_two_files_of_settings_that_disagree(tmp_path):
    write_foreign(source := tmp_path / "source", gptq(sym=False))
    (source / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    assert_refused(source, "'gptq' in config.json, but 'gptq_v2' in quantize_config.json")


ODD_SETTINGS = (None, True, -2, 0, 3, 2**70, 1.5, "x", [], [1, 2], {}, {"a": [1]})
ODD_TYPES = ("bool", "uint8", "int64", "float8_e4m3fn", "float64", "complex64")
ODD_TENSORS = (
    *(np.ravel, np.transpose, lambda x: x[None], lambda x: x.ravel()[:0], lambda x: x.ravel()[0]),
    *(lambda x, dtype=dtype: np.ones(x.shape, dtype) for dtype in ODD_TYPES),
)


def changed(settings):
    """With each value in turn, however deep, replaced by each odd one."""
    for key, value in settings.items():
        inner = changed(value) if isinstance(value, dict) else ()
        yield from (settings | {key: odd} for odd in (*ODD_SETTINGS, *inner))


@pytest.mark.parametrize(
    "layout",
    [
        gptq(group=16, shuffled=True, less="words"),
        awq(16),
        compressed_integers(group=16, symmetric=False, shuffled=True),
        compressed_integers(8, -1, symmetric=False, packed=False),
        compressed_nvfp4(input_scale=0.5),
        modelopt_nvfp4(),
        modelopt_fp8("FP8_PB_WO"),
    ],
)
def test_any_odd_setting_or_tensor_is_read_or_refused_by_name(tmp_path, layout):
    stored, _ = encoded(layout[0], weights({f"{DOWN_PROJ}.weight": (8, 32)}))
    folder = write_model(tmp_path / "source", stored)
    cases = [(stored, settings) for settings in changed(layout[1])]
    for name, change in itertools.product(stored, ODD_TENSORS):
        cases.append((stored | {name: np.array(change(stored[name]), order="C")}, layout[1]))
    refusals = []
    for tensors, settings in cases:
        if tensors is not stored:
            write_model(folder, tensors)
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
        try:
            source = read_source(str(folder), open_model(str(folder)))
            source.stored.format.input_roundings(source.stored)
            for tensor in source.tensors:
                values = tensor.read(0, tensor.rows, np.dtype("float32"))
                assert values.shape == (tensor.rows, tensor.columns)
        except ValueError as error:
            refusals.append(str(error))
    assert refusals
    assert [text for text in refusals if not text.startswith(str(folder))] == []
