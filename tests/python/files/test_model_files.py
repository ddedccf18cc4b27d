"""Finding a model's tensors in files and in folders."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from lowcast._files import hub
from lowcast._files.model_files import open_model

MATRIX = np.arange(24, dtype=np.float32).reshape(4, 6)
INDEX = "model.safetensors.index.json"


def write_files(folder, files):
    """A list stands for a safetensors file with those tensors, and a dict for an index."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, list):
            save_file(dict.fromkeys(content, MATRIX), path)
        elif isinstance(content, dict):
            path.write_text(json.dumps({"weight_map": content}))
        else:
            path.write_text(content)
    return str(folder)


def names(model):
    return sorted(tensor.name for tensor in model.tensors)


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr(
        hub, "open_folder", lambda name, _: pytest.fail(f"asked the hub for {name}")
    )


@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_of_any_byte_order_and_layout(tmp_path, dtype, order):
    np.save(tmp_path / "w.npy", MATRIX.astype(dtype, order=order))
    (tensor,) = open_model(str(tmp_path / "w.npy")).tensors
    assert (tensor.name, tensor.shape, tensor.dtype) == ("w.npy", (4, 6), np.dtype(dtype[1:]))
    np.testing.assert_array_equal(tensor.read(), MATRIX.astype(dtype[1:]), strict=True)
    np.testing.assert_array_equal(tensor.read_rows(1, 3), MATRIX[1:3])


def test_a_bad_npy_is_refused_by_name(tmp_path):
    path = tmp_path / "w.npy"
    np.save(path, MATRIX)
    good = path.read_bytes()
    np.save(path, np.array([{}]), allow_pickle=True)
    for bad in [path.read_bytes(), b"", b"1,2\n", good[:40], good[:-1], good.replace(b"}", b"(")]:
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=r"w\.npy: cut off, or not a \.npy file"):
            open_model(str(path))


@pytest.mark.parametrize(
    ("files", "tensors", "unread"),
    [
        ({"model.safetensors": ["a", "b"], "config.json": "{}"}, ["a", "b"], []),
        ({"x.safetensors": ["a"], "y.safetensors": ["b"], "._x.safetensors": ""}, ["a", "b"], []),
        ({"model.safetensors": ["a"], "fp16.safetensors": ["a"]}, ["a"], ["fp16.safetensors"]),
        (
            {
                INDEX: {"a": "1.safetensors", "b": "2.safetensors"},
                "1.safetensors": ["a", "b"],
                "2.safetensors": ["b", "unlisted"],
                "consolidated.safetensors": ["c"],
            },
            ["a", "b", "unlisted"],
            ["consolidated.safetensors"],
        ),
        (
            {"unet.safetensors.index.json": {"a": "1.safetensors"}, "1.safetensors": ["a"]},
            ["a"],
            [],
        ),
    ],
    ids=["one file", "no index", "a variant", "an index", "an index of another name"],
)
def test_folders(tmp_path, files, tensors, unread):
    model = open_model(write_files(tmp_path, files))
    assert (names(model), model.unread_files) == (tensors, unread)
    np.testing.assert_array_equal(model.tensors[-1].read(), MATRIX)


def test_the_links_of_the_hub_cache(tmp_path):
    write_files(tmp_path / "blobs", {"0a": {"a": "1.safetensors"}, "0b": ["a"]})
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / INDEX).symlink_to("../blobs/0a")
    (snapshot / "1.safetensors").symlink_to("../blobs/0b")
    for source in [snapshot, snapshot / "1.safetensors", tmp_path / "blobs" / "0b"]:
        assert names(open_model(str(source))) == ["a"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"pytorch_model.bin": ""}, "no .safetensors file"),
        (
            {"x.safetensors": ["a"], "y.safetensors": ["a"]},
            "'a' is in both .*x.safe.* and .*y.safe",
        ),
        ({"model-00001-of-00002.safetensors": ["a"]}, "2 shards; found only 1"),
        ({INDEX: "{"}, "index.json: not valid JSON"),
        ({INDEX: "{}"}, "index.json: no weight_map"),
        ({INDEX: {}}, "index.json: the weight_map is empty"),
        ({INDEX: {"a": 1}}, "index.json: no weight_map"),
        ({INDEX: {"a": "../x.safetensors"}}, "outside the model's folder"),
        ({INDEX: {"a": "/x.safetensors"}}, "outside the model's folder"),
        ({INDEX: {"a": "x.safetensors"}}, "No such file.*x.safetensors"),
        ({INDEX: {"a": "x.safetensors"}, "x.safetensors": ["b"]}, "x.safetensors: no tensor 'a'"),
        ({"a.safetensors.index.json": {}, "b.safetensors.index.json": {}}, "cannot choose"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, files, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        open_model(write_files(tmp_path, files))


@pytest.mark.parametrize("source", ["./gone", "../gone", "a/b/c", "w.npy", "a/m.safetensors", "a/"])
def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no such file or folder$"):
        open_model(source)


def test_a_folder_wins_over_a_hub_id(tmp_path, monkeypatch):
    write_files(tmp_path, {"gpt2/model.safetensors": ["a"]})
    monkeypatch.chdir(tmp_path)
    assert names(open_model("gpt2")) == ["a"]


@pytest.mark.parametrize("with_shards", [True, False])
def test_one_file_wins_over_an_old_index(tmp_path, with_shards):
    files = {"model.safetensors": ["new"], INDEX: {"old": "1.safetensors"}}
    files |= {"1.safetensors": ["old"]} if with_shards else {}
    assert names(open_model(write_files(tmp_path, files))) == ["new"]


@pytest.mark.parametrize("name", ["sub/x.safetensors", "./x.safetensors.index.json"])
def test_the_config_can_name_the_weights(tmp_path, name):
    files = {
        "model.safetensors": ["usual"],
        "sub/x.safetensors": ["named"],
        "x.safetensors.index.json": {"named": "sub/x.safetensors"},
        "config.json": json.dumps({"transformers_weights": name}),
    }
    assert names(open_model(write_files(tmp_path, files))) == ["named"]


@pytest.mark.parametrize("name", ["../x.safetensors", "gone.safetensors", "x.bin", 3])
def test_a_config_that_names_no_weights_of_the_folder_is_refused(tmp_path, name):
    config = json.dumps({"transformers_weights": name})
    write_files(tmp_path, {"x.safetensors": ["a"], "m/x.bin": "", "m/config.json": config})
    with pytest.raises(ValueError, match=r"config\.json: transformers_weights is"):
        open_model(str(tmp_path / "m"))


def test_a_local_model_has_no_revision(tmp_path):
    with pytest.raises(ValueError, match="a revision is for a model on the hub"):
        open_model(write_files(tmp_path, {"model.safetensors": ["a"]}), revision="main")
