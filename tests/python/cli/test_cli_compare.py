"""What `lowcast compare` measures and reports, with NumPy and ml_dtypes as the oracle."""

import json
import re
import sys
import tracemalloc
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest

import checkpoint_files as files
import lowcast
from lowcast import checkpoint
from lowcast._cli import main
from lowcast._files import hub, safetensors
from lowcast.checkpoint._compare import run as compare_run


def weights(*shape):
    """Random, with rows of unlike sizes, so that the axis of the scales matters."""
    rng = np.random.default_rng(shape)
    return (rng.laplace(size=shape) * rng.lognormal(size=(*shape[:-1], 1))).astype(np.float32)


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def model(tmp_path):
    def write(tensors):
        safetensors.write(tmp_path / "model.safetensors", tensors)
        return str(tmp_path / "model.safetensors")

    return write


@pytest.fixture
def output(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        assert main(["compare", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def report(model, output):
    return lambda tensors: strict_json(output(model(tensors), "--json"))


def nearest(magnitudes):
    grid = np.concatenate([magnitudes, np.negative(magnitudes)])
    return lambda x: grid[np.abs(x[..., None] - grid).argmin(-1)]


def through_hifloat8(x):
    return lowcast.decode(lowcast.cast(x, "hifloat8"), "hifloat8")


# For each scheme: the value that a channel's largest magnitude maps to, the rounding, the bits.
PER_CHANNEL = {
    "int8": (127, np.rint, 8),
    "int4": (7, np.rint, 4),
    "e4m3": (448, lambda x: x.astype(ml_dtypes.float8_e4m3fn), 8),
    "e5m2": (57344, lambda x: x.astype(ml_dtypes.float8_e5m2), 8),
    "hif8": (32768, through_hifloat8, 8),
    "hif8-15": (15, through_hifloat8, 8),
    "e2m1": (6, nearest([0, 0.5, 1, 1.5, 2, 3, 4, 6]), 4),
    "e1m2": (1.75, nearest(np.arange(8) / 4), 4),
}


def sqnr(pairs):
    signal = sum(np.sum(x**2) for x, _ in pairs)
    noise = sum(np.sum((x - y) ** 2) for x, y in pairs)
    return pytest.approx(10 * np.log10(signal / noise), abs=0.01)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_error_and_size_per_channel(report, dtype):
    tensors = {"even": weights(16, 64).astype(dtype), "odd": weights(8, 33).astype(dtype)}
    result = report(tensors)
    assert result["stored_bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    assert [layer["padded"] for layer in result["layers"]] == [False, True]
    for name, (limit, rounding, bits) in PER_CHANNEL.items():
        pairs = []
        for layer in result["layers"]:
            x = tensors[layer["name"]].astype(np.float64)
            scale = np.abs(x).max(axis=1, keepdims=True) / limit
            pairs.append((x, rounding(x / scale).astype(np.float64) * scale))
            assert layer["sqnr_db"][name] == sqnr(pairs[-1:])
        scheme = result["schemes"][name]
        assert scheme["sqnr_db"] == sqnr(pairs)
        assert scheme["bytes"] == {8: 16 * 64 + 8 * 33, 4: 16 * 32 + 8 * 17}[bits] + 4 * (16 + 8)
        assert scheme["bytes_per_second"] > 0


def test_ifmr_is_compared_with_the_same_scheme_unclipped(report):
    x = np.random.default_rng(0).standard_normal((512, 512)).astype(np.float32)
    plain, clipped = (report({"w": x})["schemes"][name] for name in ["int8-tensor", "int8-ifmr"])
    scale = np.abs(x).max() / 127
    assert plain["sqnr_db"] == sqnr([(x, np.rint(x / scale) * scale)])
    assert clipped["sqnr_db"] > plain["sqnr_db"] + 0.5
    assert clipped["bytes"] == plain["bytes"] == x.size + 4


def test_the_worst_layer_is_named_and_layers_keep_their_order(model, output):
    tensors = {f"h.{index}.weight": weights(8, 64) for index in [10, 9, 2]}
    tensors["h.9.weight"][:, 0] *= 50
    result = strict_json(output(model(tensors), "--json"))
    assert [layer["name"][2:-7] for layer in result["layers"]] == ["2", "9", "10"]
    assert result["schemes"]["int8"]["worst_layer"] == "h.9.weight"
    table = output(model(tensors))
    assert table.index("h.9.weight") < table.index("h.2.weight")
    assert f"{result['schemes']['int8']['sqnr_db']:.1f}" in table
    assert lowcast.active_target() in table
    assert result["instruction_set"] == lowcast.active_target()


@pytest.mark.parametrize(
    ("shapes", "layout"),
    [
        ({"fc.weight": (8, 24), "score.weight": (1, 24)}, "rows"),
        ({"attn.c_attn.weight": (8, 24), "attn.c_proj.weight": (8, 8)}, "columns"),
        ({"attn.c_attn.weight": (24, 8), "attn.c_proj.weight": (8, 8)}, "rows"),
        ({"conv1d.weight": (8, 4, 3), "conv2d.weight": (8, 3, 3, 3)}, "filters"),
        ({"position_embeddings": (1, 5, 8)}, "stacked_rows"),
        ({"experts.gate_up_proj": (2, 8, 8), "experts.down_proj": (2, 8, 4)}, "stacked_rows"),
        ({"experts.gate_up_proj": (2, 8, 8), "experts.down_proj": (2, 4, 8)}, "stacked_columns"),
        ({"mlp.experts.gate_up_proj": (2, 256, 128)}, "stacked_rows"),
    ],
)
def test_scales_follow_the_output_channels(report, shapes, layout):
    tensors = {name: weights(*shape) for name, shape in shapes.items()}
    layers = report(tensors)["layers"]
    assert {layer["name"]: layer["layout"] for layer in layers} == dict.fromkeys(shapes, layout)
    for layer in layers:
        x = tensors[layer["name"]]
        reduced = -2 if "columns" in layout else -1
        if layout == "filters":
            reduced = tuple(range(1, x.ndim))
        scale = np.abs(x).max(axis=reduced, keepdims=True) / 127
        assert layer["sqnr_db"]["int8"] == sqnr([(x, np.rint(x / scale) * scale)])


def test_no_tensor_is_left_out_in_silence(model, output):
    left_out = {
        "attn.bias": (np.tril(np.ones((1, 1, 8, 8), np.float32)), "bias or attention mask"),
        "norm.weight": (weights(8), "vector or scalar"),
        "cls_token": (weights(1, 1, 8), "vector or scalar"),
        "ids": (np.ones((2, 4), np.int64), "stored as int64"),
        "q.weight": (np.ones((2, 4), ml_dtypes.float8_e4m3fn), "stored as float8_e4m3fn"),
        "q.weight_scale_inv": (weights(2, 2), "quantization scale or offset"),
        "void": (np.ones((0, 4), np.float32), "empty"),
        "nan": (np.full((2, 2), np.nan, ml_dtypes.bfloat16), "holds NaN or Inf as float32"),
        "inf": (np.float16([[1, -np.inf]]), "holds NaN or Inf as float32"),
        "vast": (np.float64([[1, 1e300]]), "holds NaN or Inf as float32"),
    }
    path = model({"w": weights(4, 4)} | {name: array for name, (array, _) in left_out.items()})
    result = strict_json(output(path, "--json"))
    assert [layer["name"] for layer in result["layers"]] == ["w"]
    reasons = {item["name"]: item["reason"] for item in result["left_out"]}
    assert reasons == {name: reason for name, (_, reason) in left_out.items()}
    table = output(path)
    assert all(name in table and reason in table for name, reason in reasons.items())


def test_unread_files_are_named(tmp_path, model, output):
    model({"w": weights(4, 4)})
    (tmp_path / "adapter.safetensors").touch()
    assert "not read: adapter.safetensors" in output(tmp_path)
    assert strict_json(output(tmp_path, "--json"))["unread_files"] == ["adapter.safetensors"]


def test_an_exact_result_is_null_in_json(model, output):
    path = model({"zeros": np.zeros((4, 4), np.float32)})
    schemes = strict_json(output(path, "--json"))["schemes"]
    assert {scheme["sqnr_db"] for scheme in schemes.values()} == {None}
    assert "exact" in output(path)


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_very_small_and_very_large_weights_have_the_same_error(report, factor):
    x = weights(8, 64)
    expected, found = (report({"w": w})["layers"][0]["sqnr_db"] for w in [x, x * factor])
    for name in PER_CHANNEL:
        assert found[name] == pytest.approx(expected[name], abs=0.01)


def test_a_big_endian_fortran_npy_gives_the_same_report(tmp_path, report, output):
    x = weights(8, 32)
    np.save(tmp_path / "w.npy", x.astype(">f8", order="F"))
    (layer,) = strict_json(output(tmp_path / "w.npy", "--json"))["layers"]
    assert layer["sqnr_db"] == report({"w": x})["layers"][0]["sqnr_db"]


def test_memory_holds_one_matrix_however_many_there_are(model, output):
    matrix = weights(512, 512)
    tensors = {f"w{index}": matrix for index in range(16)}
    path = model(tensors | {"experts.w": np.broadcast_to(matrix, (16, 512, 512))})
    tracemalloc.start()
    try:
        output(path, "--json")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * matrix.nbytes


def test_names_stay_text_and_fit_80_columns(model, output):
    names = ["[/red]:smile:", "\x1b[2Ja\nb", "模型", "very." * 30]
    table = output(model({name: weights(4, 4) for name in names} | {"[b]\x07": weights(4)}))
    for shown in ["[/red]:smile:", r"\x1b[2Ja\nb", "模型", r"[b]\x07"]:
        assert shown in table
    assert not re.search("[\x1b\x07…]", table)
    assert max(map(len, table.splitlines())) <= 80


@pytest.mark.parametrize(("suffix", "signature"), [("png", b"\x89PNG"), ("PDF", b"%PDF")])
def test_the_plot_leaves_stdout_to_the_report(tmp_path, model, output, suffix, signature):
    pytest.importorskip("matplotlib", reason="--plot needs the plot extra")
    path = model({"w": weights(4, 4), "zeros": np.zeros((4, 4), np.float32)})
    assert strict_json(output(path, "--json", "--plot", tmp_path / f"p.{suffix}"))["layers"]
    assert (tmp_path / f"p.{suffix}").read_bytes().startswith(signature)


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_the_plot(tmp_path, model, output):
    matplotlib = pytest.importorskip("matplotlib", reason="--plot needs the plot extra")
    path = model({name: weights(4, 4) for name in [r"$\bad{$", "模型\x1b"]})
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        output(path, "--plot", tmp_path / "p.svg")
    texts = set(ElementTree.parse(tmp_path / "p.svg").getroot().itertext())
    assert {r"$\bad{$", r"模型\x1b", "int8 per tensor, IFMR"} <= texts


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("p.txt", "must end in .png"),
        ("gone/p.png", "gone/p.png: No such file"),
        ("p.png", "[plot]"),
    ],
)
def test_a_plot_that_cannot_be_made_fails_first(tmp_path, monkeypatch, capsys, name, cause):
    pytest.importorskip("matplotlib", reason="--plot needs the plot extra")
    if cause == "[plot]":
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(compare_run, "open_model", lambda *_, **__: pytest.fail("the work began"))
    assert main(["compare", "./model", "--plot", str(tmp_path / name)]) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_ctrl_c_ends_quietly_and_keeps_the_old_plot(tmp_path, model, monkeypatch, capsys):
    pytest.importorskip("matplotlib", reason="--plot needs the plot extra")

    def interrupt(*_):
        raise KeyboardInterrupt

    path = model({"w": weights(4, 4)})
    (tmp_path / "p.png").write_bytes(b"old")
    monkeypatch.setattr(lowcast, "squared_error", interrupt)
    assert main(["compare", path, "--plot", str(tmp_path / "p.png")]) == 130
    assert capsys.readouterr() == ("", "")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.safetensors", "p.png"]
    assert (tmp_path / "p.png").read_bytes() == b"old"


def test_distilgpt2_from_the_hub(output):
    try:
        hub.list_files("distilbert/distilgpt2")
    except ConnectionError as error:
        pytest.skip(str(error))
    result = strict_json(output("distilbert/distilgpt2", "--json"))
    layouts = [layer["layout"] for layer in result["layers"]]
    assert (layouts.count("columns"), layouts.count("rows")) == (6 * 4, 2)
    masks = [item for item in result["left_out"] if item["reason"] == "bias or attention mask"]
    assert len(masks) == 6
    db = {name: scheme["sqnr_db"] for name, scheme in result["schemes"].items()}
    assert db["int8"] > db["e4m3"] > db["e5m2"] > db["int4"] > 10
    assert db["int8"] > db["int8-ifmr"] > db["int8-tensor"]
    assert 0.25 < result["schemes"]["int8"]["bytes"] / result["stored_bytes"] < 0.26


@pytest.mark.parametrize("fp8", [False, True], ids=["float", "FP8"])
def test_checkpoint_schemes_give_what_quantize_gives(tmp_path, output, fp8):
    tensors, config = files.llama(hidden=256), {}
    if fp8:
        names = [f"{name}.weight" for name in files.projections(tensors)]
        tensors, config = (
            files.as_fp8(tensors, names, scale_dtype="float8_e8m0fnu")[0],
            {"quantization_config": files.fp8_settings()},
        )
    source = files.write_model(tmp_path / "source", tensors, **config)
    result = strict_json(output(source, "--json", "--group-size", 64))
    compared = {layer["name"]: layer["sqnr_db"] for layer in result["layers"]}
    assert list(result["checkpoints"]) == files.SCHEMES
    for scheme, outlook in result["checkpoints"].items():
        group_size = 64 if scheme in ("w4a16", "w8a16") else None
        report = checkpoint.quantize(source, tmp_path / scheme, scheme, group_size=group_size)
        assert result["schemes"][scheme]["sqnr_db"] == pytest.approx(report.to_dict()["sqnr_db"])
        assert outlook == {"layers": 7, "bytes": report.output_bytes, "refusal": None}
        for layer in report.to_dict()["layers"]:
            assert compared[f"{layer['name']}.weight"][scheme] == pytest.approx(layer["sqnr_db"])


def test_zero_points_are_measured_and_counted(tmp_path, output):
    source = files.write_model(tmp_path / "source", files.llama())
    result = strict_json(output(source, "--json", "--asymmetric"))["schemes"]["w4a16"]
    report = checkpoint.quantize(source, tmp_path / "out", "w4a16", asymmetric=True)
    assert result["sqnr_db"] == pytest.approx(report.sqnr_db)
    stored = files.read_tensors(tmp_path / "out").items()
    parts = [x for name, x in stored if name.endswith(("_packed", "_scale", "_zero_point"))]
    assert result["bytes"] == sum(x.nbytes for x in parts)


def test_a_scheme_that_quantize_would_refuse_is_named(tmp_path, output):
    table = output(files.write_model(tmp_path, files.llama(hidden=96)))
    assert re.search(r"fp8-block +per 128x128( +-){4} +0 +-", table)
    assert "Refused by `lowcast quantize`: nothing can be quantized as fp8-block" in table


def test_the_scheme_table_counts_only_the_layers_that_are_converted(tmp_path, output):
    tensors = files.llama(hidden=192)
    tensors["model.embed_tokens.weight"] *= 100
    source = files.write_model(tmp_path / "source", tensors)
    result = checkpoint.compare(source).to_dict()
    report = checkpoint.quantize(source, tmp_path / "out", "w4a16")
    scheme = result["schemes"]["w4a16"]
    assert scheme["sqnr_db"] == pytest.approx(report.sqnr_db)
    assert scheme["scales"] == f"per {report.group_size}"
    assert scheme["worst_layer"] == f"{report.worst_layers()[0].name}.weight"
    stored = files.read_tensors(tmp_path / "out")
    parts = [x for name, x in stored.items() if name.endswith(("weight_packed", "weight_scale"))]
    assert scheme["bytes"] == sum(x.nbytes for x in parts)
    assert result["layers"][0]["converted_by"] == []
    assert "w8a8" in result["layers"][1]["converted_by"]
    bits = 4 + 16 / report.group_size
    assert re.search(rf"w4a16 .* {bits:.2f} +{report.sqnr_db:.1f} ", output(source))
    assert strict_json(output(source, "--json"))["checkpoints"] == result["checkpoints"]


def test_fused_experts_are_measured_as_quantize_cuts_them(tmp_path):
    # Square, so that only the model's type says that they are stored as [in, out].
    experts = "model.layers.0.feed_forward.experts"
    shapes = {f"{experts}.gate_up_proj": (2, 128, 256), f"{experts}.down_proj": (2, 128, 128)}
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_local_experts": 2}
    source = files.write_model(
        tmp_path / "source", files.weights(shapes), model_type="llama4_text", **sizes
    )
    comparison = checkpoint.compare(source)
    for scheme in files.SCHEMES:
        report = checkpoint.quantize(source, tmp_path / scheme, scheme, loader="lowcast")
        assert comparison.total(scheme).sqnr_db == pytest.approx(report.sqnr_db)


@pytest.mark.parametrize("read", ["model.safetensors", "config.json", "weights.png"])
def test_the_plot_never_replaces_an_input(tmp_path, read):
    pytest.importorskip("matplotlib", reason="--plot needs the plot extra")
    source = files.write_model(tmp_path, files.llama())
    plot = tmp_path / "weights.png"
    if read == plot.name:
        source = (tmp_path / "model.safetensors").rename(plot)
    else:
        plot.symlink_to(read)
    before = files.contents(tmp_path)
    with pytest.raises(ValueError, match=f"would replace the input .*{read}"):
        checkpoint.compare(source, plot=plot)
    assert files.contents(tmp_path) == before
