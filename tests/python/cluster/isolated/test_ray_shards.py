"""Conversions without data, whose shards are Ray's tasks."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoint_files import contents, llama, write_model
from cluster_runs import assert_same_files
from foreign_checkpoints import gptq, write_foreign
from local_hub import LocalHub
from lowcast import checkpoint
from text_models import save_model

TOKEN = "hf_TokenOfThisTestAlone0123456789"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LocalHub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


def on_both(convert, source, *arguments, **options):
    """The report from the cluster, once it is known to tell the same as one machine's."""
    there = convert(source, "out", *arguments, **options, ray="auto").to_dict()
    here = convert(source, "expected", *arguments, **options).to_dict()
    assert_same_files("out", "expected")
    assert {key for key in here if here[key] != there[key]} == {"cluster", "destination", "seconds"}
    return there


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "w8a8", "format": "ascend"},
        {"scheme": "fp8-block", "format": "fp8"},
        {"scheme": "w4a16", "asymmetric": True, "layers": ["mlp=mxfp4"]},
        # Each fused set's layers lie in several shards.
        {"scheme": "nvfp4a16"},
    ],
)
def test_the_bytes_are_those_of_one_machine(options):
    write_model(Path("source"), llama(3), shards=5)
    report = on_both(checkpoint.quantize, "source", **options)
    assert report["cluster"] == {"nodes": 2, "workers": 2, "threads": 1, "exchanged_bytes": 0}


def test_experts_are_stacked_and_decoded_as_on_one_machine():
    save_model("gpt_oss", Path("source"))
    on_both(checkpoint.quantize, "source", "mxfp4")
    Path("out").rename("quantized"), Path("expected").rename("unused")
    on_both(checkpoint.dequantize, "quantized")


def test_a_quantized_source_on_the_hub_is_repacked(hub):
    write_foreign(Path("source"), gptq(signed=True), shards=3)
    hub.commit("org/m", contents(Path("source")))
    report = on_both(checkpoint.quantize, "org/m", "w4a16")
    assert all(layer["repacked"] for layer in report["layers"])


def test_there_is_one_count_of_progress():
    write_model(Path("source"), llama(3), shards=5)
    seen = []
    report = checkpoint.quantize(
        "source", "out", "w8a8", ray="auto", on_progress=lambda *both: seen.append(both)
    )
    assert seen == sorted(set(seen))
    assert (seen[0], seen[-1]) == ((0, report.source_bytes), (report.source_bytes,) * 2)
    assert len(seen) > 5


def test_a_bad_weight_gets_the_error_of_one_machine():
    tensors = llama()
    tensors["model.layers.0.mlp.up_proj.weight"][3, 3] = np.nan
    write_model(Path("source"), tensors, shards=4)
    with pytest.raises(ValueError, match=r"up_proj.weight' holds NaN or Inf$"):
        checkpoint.quantize("source", "out", "w8a8", ray="auto")
    assert not Path("out").exists()


def test_the_drivers_umask_counts():
    write_model(Path("source"), llama(), shards=2)
    before = os.umask(0o077)
    try:
        checkpoint.quantize("source", "out", "w8a8", ray="auto")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").iterdir()} == {0o600}


def test_each_shard_of_a_private_model_is_fetched_once_and_its_token_is_written_nowhere(hub):
    files = contents(write_model(Path("source"), llama(4, 256, 512), shards=6))
    commit, hub.token = hub.commit("org/m", files), TOKEN
    # The nodes know neither this hub nor the token, and the branch moves.
    hub.after_download["config.json"] = lambda: hub.commit("org/m", {"README.md": b"Moved."})
    command = "quantize org/m out --scheme w8a8 --json --ray auto"
    child = subprocess.run(
        [sys.executable, "-m", "lowcast", *command.split()],
        env=os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN},
        capture_output=True,
        text=True,
        check=False,
    )
    assert child.returncode == 0, child.stderr
    assert json.loads(child.stdout)["revision"] == commit
    assert "On 2 nodes of a Ray cluster, as 2 workers of 1 thread" in child.stderr
    shards = sorted(name for name in files if name.endswith(".safetensors"))
    assert sorted(name for name in hub.downloads if name in shards) == shards
    assert sum(size for _, size in hub.parts) < 0.1 * sum(map(len, files.values()))
    assert list(Path.home().glob(".cache/**/*.safetensors")) == []
    checkpoint.quantize("source", "expected", "w8a8")
    assert all(Path("out", x).read_bytes() == Path("expected", x).read_bytes() for x in shards)

    written = [path for root in (Path.home(), Path()) for path in root.rglob("*") if path.is_file()]
    assert any(path.name.startswith("worker-") for path in written)
    assert [path for path in written if TOKEN.encode() in path.read_bytes()] == []
    assert TOKEN not in child.stdout + child.stderr
