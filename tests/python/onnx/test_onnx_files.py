"""The files that lowering reads and writes: external data, links and permissions."""

import os
import stat

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import lowcast
import lowcast.onnx
from lowcast._cli import main
from onnx_models import (
    info,
    model_of,
    on_library,
    on_stock,
    one_node,
    quantizer,
    untyped,
    weighted_model,
    when_lowered,
)
from support import assert_same_bits, normal

X = normal((4, 16))


def lower(source, target):
    return main(["onnx", "lower", str(source), str(target)])


def move_behind_link(path, real):
    real.parent.mkdir(parents=True, exist_ok=True)
    path.rename(real)
    path.symlink_to(os.path.relpath(real, path.parent))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_with_external_data(model, path, location="weights.bin"):
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)


@pytest.mark.parametrize("form", ["bytes", "path", "text"])
def test_a_model_may_be_bytes_or_a_path(tmp_path, form):
    model, path = weighted_model(), tmp_path / "model.onnx"
    expected, serialized = on_library(model, {"x": X}), model.SerializeToString()
    save_with_external_data(model, path)
    source = {"bytes": serialized, "path": path, "text": str(path)}[form]
    assert_same_bits(on_library(source, {"x": X}), expected)
    assert_same_bits(when_lowered(source, {"x": X}), expected)


def test_data_that_was_not_loaded_stays_where_it_is(tmp_path):
    save_with_external_data(weighted_model(), tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    assert lowcast.onnx.lower(model).graph.initializer == model.graph.initializer


def test_the_command_copies_external_data(tmp_path, capsys):
    source, target = tmp_path / "in" / "model.onnx", tmp_path / "lowered.onnx"
    source.parent.mkdir()
    save_with_external_data(weighted_model(), source)
    expected = on_library(source, {"x": X})
    assert main(["onnx", "lower", str(source), str(target)]) == 0
    assert capsys.readouterr().out == f"Lowered 1 NPU node, and wrote {target} and {target}.data.\n"
    (source.parent / "weights.bin").unlink()
    onnx.checker.check_model(target, full_check=True)
    assert_same_bits(on_stock(target, {"x": X}), expected)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unknown node", "cannot lower NPUFastGelu node 'it'"),
        ("no model", "not an ONNX model"),
        ("empty file", "not an ONNX model"),
        ("no data", "cannot read the data of 'w'"),
        ("short data", "cannot read the data of 'w'"),
        ("data in the way", "out.onnx.data: holds the data of"),
    ],
)
def test_the_command_writes_nothing_when_it_fails(tmp_path, capsys, fault, message):
    source, data = tmp_path / "in.onnx", tmp_path / "weights.bin"
    location = "out.onnx.data" if fault == "data in the way" else data.name
    save_with_external_data(weighted_model(), source, location)
    if fault == "unknown node":
        onnx.save(one_node("NPUFastGelu", [X])[0], source)
    elif fault in ("no model", "empty file"):
        source.write_bytes(b"some text" if fault == "no model" else b"")
    elif fault == "no data":
        data.unlink()
    elif fault == "short data":
        data.write_bytes(b"1234")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["onnx", "lower", str(source), str(tmp_path / "out.onnx")]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("shared", [[], ["weights.bin"], ["weights.bin", "model.onnx"]], ids=len)
def test_a_model_in_a_hub_cache(tmp_path, shared):
    """Newer caches keep large files in a store that all their models share."""
    repository = tmp_path / "hub" / "models--someone--tiny"
    source = repository / "snapshots" / "0123abcd" / "onnx" / "model.onnx"
    source.parent.mkdir(parents=True)
    save_with_external_data(weighted_model(), source)
    expected = on_library(source, {"x": X})
    for number, name in enumerate(["weights.bin", "model.onnx"]):
        blob = repository / "blobs" / f"blob{number}"
        move_behind_link(source.with_name(name), blob)
        if name in shared:
            move_behind_link(blob, tmp_path / "hub" / "blobs" / f"a{number}" / "hash")

    assert_same_bits(on_library(source, {"x": X}), expected)
    assert_same_bits(when_lowered(source, {"x": X}), expected)
    assert lower(source, tmp_path / "out.onnx") == 0
    assert_same_bits(on_stock(tmp_path / "out.onnx", {"x": X}), expected)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_links_to_both_files_of_a_model(tmp_path, link):
    real, links = tmp_path / "real", tmp_path / "links"
    real.mkdir()
    links.mkdir()
    save_with_external_data(weighted_model(), real / "model.onnx")
    expected = on_library(real / "model.onnx", {"x": X})
    for path in real.iterdir():
        link(path, links / path.name)
    assert_same_bits(when_lowered(links / "model.onnx", {"x": X}), expected)


@pytest.mark.parametrize("folder", ["model", "hub/models--someone--tiny/snapshots/0123abcd"])
@pytest.mark.parametrize("way", ["link", "relative", "absolute"])
def test_a_file_from_elsewhere_is_not_copied(tmp_path, capsys, folder, way):
    source, private = tmp_path / folder / "model.onnx", tmp_path / "hub" / "private"
    source.parent.mkdir(parents=True)
    model = weighted_model()
    save_with_external_data(model, source)
    move_behind_link(source.with_name("weights.bin"), private)
    places = {"relative": os.path.relpath(private, source.parent), "absolute": str(private)}
    model.graph.initializer[0].external_data[0].value = places.get(way, "weights.bin")
    source.write_bytes(model.SerializeToString())
    before = contents(tmp_path)
    assert lower(source, tmp_path / "out.onnx") == 1
    assert "leads outside the model's folder" in capsys.readouterr().err
    assert contents(tmp_path) == before
    with pytest.raises(ValueError, match="leads outside the model's folder"):
        lowcast.onnx.lower(source)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("in.onnx.data", "is the model to lower"),
        ("folder/../in.onnx.data", "is the model to lower"),
        ("link", "is the model to lower"),
        ("in.onnx", "is the model to lower"),
        ("weights.bin", "holds the data of"),
    ],
)
def test_no_output_replaces_an_input(tmp_path, capsys, target, message):
    source = tmp_path / "in.onnx.data"
    save_with_external_data(weighted_model(), source)
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "folder").mkdir()
    before = contents(tmp_path)
    assert lower(source, tmp_path / target) == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("model_mode", "data_mode", "expected"),
    [(0o600, 0o644, 0o600), (0o644, 0o640, 0o640), (0o777, 0o777, 0o644)],
    ids=oct,
)
def test_the_output_is_no_more_open_than_the_source(
    tmp_path, request, exists, model_mode, data_mode, expected
):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    source, outputs = tmp_path / "in.onnx", [tmp_path / "out.onnx", tmp_path / "out.onnx.data"]
    save_with_external_data(weighted_model(), source)
    source.chmod(model_mode)
    (tmp_path / "weights.bin").chmod(data_mode)
    for path in outputs if exists else []:
        path.touch()
    assert lower(source, outputs[0]) == 0
    assert [stat.S_IMODE(path.stat().st_mode) for path in outputs] == [expected] * 2


@pytest.mark.large
def test_a_model_of_over_2_gb(tmp_path):
    rows, source, target = 2**24 + 8, tmp_path / "in.onnx", tmp_path / "out.onnx"
    with (tmp_path / "tables.bin").open("wb") as file:
        file.seek(2 * rows * 64 - X.nbytes)
        file.write(X.tobytes())
    tables = []
    for index, name in enumerate("ab"):
        table = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[rows, 16])
        table.data_location = TensorProto.EXTERNAL
        place = {"location": "tables.bin", "offset": index * rows * 64, "length": rows * 64}
        for key, value in place.items():
            table.external_data.add(key=key, value=str(value))
        tables.append(table)
    nodes = [
        *(helper.make_node("Gather", [name, "ids"], [f"{name}_rows"]) for name in "ab"),
        helper.make_node("Add", ["a_rows", "b_rows"], ["v"]),
        quantizer(["v"], dst_type=36),
    ]
    feeds = {"ids": np.arange(rows - 4, rows)}
    inputs, outputs = [info("ids", feeds["ids"])], untyped(["y", "scale"])
    onnx.save(model_of(nodes, inputs, outputs, tables, opset=13), source)

    assert main(["onnx", "lower", str(source), str(target)]) == 0
    onnx.checker.check_model(target, full_check=True)
    assert_same_bits(on_stock(target, feeds), lowcast.dynamic_quant(X, "float8_e4m3fn"))
    with pytest.warns(UserWarning, match="raised"):
        in_memory = lowcast.onnx.lower(source)
    assert in_memory.graph.initializer[1].raw_data.endswith(X.tobytes())
