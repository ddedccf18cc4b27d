"""The file of activation scales: its versions, and the models that it is accepted for."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from checkpoint_files import (
    DOWN_PROJ,
    Q_PROJ,
    as_fp8,
    fp8_settings,
    llama,
    projections,
    read_tensors,
    write_model,
)
from lowcast import checkpoint
from lowcast._files import activation_scales
from lowcast._files.activation_scales import InputScales
from lowcast.checkpoint import _static

STORED = Path(__file__).parents[1] / "stored"
VERSION_1, VERSION_2 = (STORED / f"activation-scales-{version}.json" for version in (1, 2))
SCALES = InputScales(0.03125, 0.015625, -12)


def tensors(dtype="float32"):
    """Those that the stored files were made for. No random generator can change them."""
    return {
        name: (np.arange(x.size) ** 2 * (number + 1) % 1009 / 7e3 - 0.07)
        .reshape(x.shape)
        .astype(dtype)
        for number, (name, x) in enumerate(llama().items())
    }


def convert(folder, weights, file=VERSION_2, **config):
    source = write_model(folder / "source", weights, **config)
    checkpoint.quantize(source, folder / "out", "w8a8-static", calibration=file, loader="lowcast")
    return read_tensors(folder / "out")


def test_stored_files_of_each_version_open_whole():
    old, new = activation_scales.read(VERSION_1), activation_scales.read(VERSION_2)
    layers = dict.fromkeys(projections(tensors()), SCALES)
    assert old == activation_scales.ActivationScales("tiny", "ifmr", 64, layers)
    assert new.layers == layers | {DOWN_PROJ: replace(SCALES, per_token=True)}
    assert new.weights.keys() == tensors().keys()


def test_the_writer_gives_the_stored_bytes(tmp_path):
    activation_scales.write(tmp_path / "copy.json", activation_scales.read(VERSION_2))
    assert (tmp_path / "copy.json").read_bytes() == VERSION_2.read_bytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_same_weights_in_other_shards_and_types_are_accepted(tmp_path, dtype):
    written = convert(tmp_path, tensors(dtype), shards=3)
    assert written[f"{Q_PROJ}.input_scale"].item() == SCALES.symmetric_scale
    assert f"{DOWN_PROJ}.input_scale" not in written


def test_the_same_weights_in_fp8_are_accepted(tmp_path):
    names = [f"{name}.weight" for name in projections(tensors())]
    stored, _ = as_fp8(tensors(), names)
    assert f"{Q_PROJ}.input_scale" in convert(tmp_path, stored, quantization_config=fp8_settings())


def test_the_weights_are_known_without_their_prefix(tmp_path):
    def renamed(weights):
        return {name.removeprefix("model."): x for name, x in weights.items()}

    assert "layers.0.mlp.up_proj.input_scale" in convert(tmp_path / "a", renamed(tensors()))
    with pytest.raises(ValueError, match="whose weights are not this model's"):
        convert(tmp_path / "b", renamed(llama()))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (f"{Q_PROJ}.weight", lambda x: x[::-1].copy()),
        (f"{DOWN_PROJ}.weight", lambda x: x + np.float32(1e-3)),
        ("model.layers.0.input_layernorm.weight", lambda x: x * np.float32(1.1)),
    ],
    ids=["other values", "tuned a little", "rescaled"],
)
def test_another_model_of_the_same_shape_is_refused(tmp_path, name, change):
    other = tensors() | {name: change(tensors()[name])}
    with pytest.raises(ValueError, match=rf"made for tiny, .*\({name} differs\)"):
        convert(tmp_path, other)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    assert f"{DOWN_PROJ}.input_scale" in convert(tmp_path, other, VERSION_1)


def test_a_layer_that_scales_per_token_takes_its_fused_partners_along():
    scales = activation_scales.read(VERSION_1)
    scales = replace(scales, layers=scales.layers | {Q_PROJ: replace(SCALES, per_token=True)})
    modules = list(scales.layers)
    found = _static.input_scales("file", scales, modules, modules, np.dtype("float32"))
    static = {name.rpartition(".")[2] for name in found}
    assert static == {"o_proj", "gate_proj", "up_proj", "down_proj"}


def edited(tmp_path, change):
    document = json.loads(VERSION_2.read_text())
    change(document)
    (tmp_path / "edited.json").write_text(json.dumps(document), encoding="utf-16")
    return tmp_path / "edited.json"


def test_without_its_fingerprints_a_file_serves_any_model(tmp_path):
    file = edited(tmp_path, lambda document: document.pop("weights"))
    assert f"{Q_PROJ}.input_scale" in convert(tmp_path, llama(), file)


@pytest.mark.parametrize(
    ("model", "name"),
    [("org/tiny", "org/tiny"), ("/data/private/tiny/", "tiny"), ("../tiny", "tiny")],
)
def test_the_models_name_shows_no_folder(tmp_path, model, name):
    file = edited(tmp_path, lambda document: document.update(model=model))
    assert activation_scales.read(file).model == name


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d["layers"][Q_PROJ].update(per_token="no"), "per_token must be true or false"),
        (lambda d: d["layers"][Q_PROJ].update(pertoken=True), "unknown key 'pertoken'"),
        (lambda d: d["weights"][f"{Q_PROJ}.weight"].update(signs=1), "8 hexadecimal digits"),
        (lambda d: d.update(lowcast_activation_scales=3), "upgrade lowcast"),
        (lambda d: d.update(model="x" * 2**24), "over 32 MiB"),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        activation_scales.read(edited(tmp_path, change))
