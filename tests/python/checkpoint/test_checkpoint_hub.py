"""Converting a model from the hub, with the real client and a hub on the loopback interface."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from checkpoint_files import INDEX, contents, llama, read_json, write_model
from lowcast import checkpoint
from lowcast._cli import main
from lowcast._files import hub as hub_files

local_hub = pytest.importorskip("local_hub", reason="the local hub needs datasets")

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
OTHERS = {"tokenizer.json": b"{}", "generation_config.json": b"{}", "pytorch_model.bin": b"old"}


def model_files(name, factor=1):
    tensors = {key: factor * x for key, x in llama().items()}
    return contents(write_model(Path(name), tensors, shards=2)) | OTHERS


def converted(name):
    checkpoint.quantize(name, f"{name}-out", "w8a8")
    return shards(f"{name}-out")


def shards(folder):
    return [Path(folder, shard).read_bytes() for shard in SHARDS]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with local_hub.LocalHub(tmp_path / "cache", monkeypatch) as hub:
        hub.first = hub.commit("org/m", model_files("first"))
        yield hub


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def cached():
    return {path.name for path in Path("cache").glob("*/snapshots/*/*")}


def test_the_plan_comes_before_the_download_and_only_needed_files_follow(hub):
    before = set()
    report = checkpoint.quantize("org/m", "out", "w8a8", on_plan=lambda _: before.update(cached()))
    assert before == {INDEX, "config.json", "generation_config.json"}
    assert cached() - before == {*SHARDS, "tokenizer.json"}
    assert report.skipped_files == ("pytorch_model.bin",)
    assert shards("out") == converted("first")


@pytest.mark.parametrize("moment", ["config.json", *SHARDS])
def test_a_branch_that_moves_meanwhile_changes_nothing(hub, moment):
    second = model_files("second", 2) | {"tokenizer.json": b"[]"}
    hub.after_download[moment] = lambda: hub.commit("org/m", second)
    report = checkpoint.quantize("org/m", "out", "w8a8")
    assert not hub.after_download
    assert (report.revision, shards("out")) == (hub.first, converted("first"))
    assert read_json(Path("out"), "tokenizer.json") == {}
    assert f"org/m DST --revision {hub.first}" in Path("out/README.md").read_text()


def test_every_command_takes_a_revision(hub, capsys):
    hub.repositories["org/m"]["v1"] = hub.repositories["org/m"]["main"]
    converted("first")
    quantized = hub.commit("org/m", contents(Path("first-out")))
    hub.commit("org/m", {"README.md": b"Moved."})
    for command, commit in [
        ("quantize org/m out --scheme w8a8 --revision v1", hub.first),
        ("compare org/m --revision v1", hub.first),
        (f"dequantize org/m float --revision {quantized}", quantized),
    ]:
        assert main([*command.split(), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["revision"] == commit
    assert shards("out") == shards("first-out")


@pytest.mark.parametrize("revision", ["v9", "9" * 40])
def test_an_unknown_revision_is_named(hub, revision):
    with pytest.raises(FileNotFoundError, match=f"no branch, tag or commit '{revision}'"):
        checkpoint.compare("org/m", revision=revision)


def test_a_converted_model_converts_again_offline(hub, go_offline):
    checkpoint.quantize("org/m", "out", "w8a8")
    go_offline()
    assert checkpoint.quantize("org/m", "again", "w8a8").revision == hub.first
    assert contents(Path("again")) == contents(Path("out"))


@pytest.mark.parametrize("download", ["compare", "hf download", "one by one"])
def test_offline_the_files_that_the_cache_lacks_are_named(hub, go_offline, download):
    missing = r"generation_config\.json, tokenizer\.json$"
    if download == "compare":
        checkpoint.compare("org/m")
    elif download == "hf download":
        huggingface_hub.snapshot_download("org/m", allow_patterns=["model*", "config.json"])
    else:
        missing = r"its tokenizer or processor \(tokenizer\.json"
        for name in (*SHARDS, INDEX, "config.json"):
            huggingface_hub.hf_hub_download("org/m", name)
    go_offline()
    assert len(checkpoint.compare("org/m").layers) == 8
    with pytest.raises(
        FileNotFoundError, match=f"cannot be reached, and the cache lacks {missing}"
    ):
        checkpoint.quantize("org/m", "out", "w8a8")
    assert not list(Path().glob("out*"))


def test_offline_after_a_dry_run_the_shards_are_named(hub, go_offline):
    checkpoint.quantize("org/m", "out", "w8a8", dry_run=True)
    go_offline()
    with pytest.raises(FileNotFoundError, match=f"the cache lacks {', '.join(SHARDS)}"):
        checkpoint.quantize("org/m", "out", "w8a8")
    shutil.rmtree("cache")
    with pytest.raises(ConnectionError, match="the hub cannot be reached"):
        checkpoint.quantize("org/m", "out", "w8a8")


@pytest.mark.parametrize("busy", ["/api/models/org/m", "/tree/", SHARDS[1]])
@pytest.mark.parametrize("times", [1, 9])
def test_a_request_that_gets_429_is_tried_again(hub, monkeypatch, busy, times):
    answer, refusals, waits = local_hub._Handler.do_GET, [429] * times, []

    def answer_unless_busy(handler):
        if busy in handler.path and refusals:
            return handler._send(refusals.pop(), {"Retry-After": "7"})
        return answer(handler)

    monkeypatch.setattr(local_hub._Handler, "do_GET", answer_unless_busy)
    monkeypatch.setattr("time.sleep", waits.append)
    if times == 1:
        assert len(checkpoint.quantize("org/m", "out", "w8a8", dry_run=True).layers) == 7
    else:
        with pytest.raises(OSError, match="429"):
            checkpoint.quantize("org/m", "out", "w8a8", dry_run=True)
    assert len(waits) == min(times, 5)
    assert min(waits) >= 7


def test_flan_t5_from_the_real_hub(tmp_path):
    try:
        hub_files.list_files("google/flan-t5-small")
    except ConnectionError as error:
        pytest.skip(str(error))
    plan, report = (
        checkpoint.quantize("google/flan-t5-small", tmp_path / "out", "w8a8", dry_run=dry_run)
        for dry_run in (True, False)
    )
    assert len(plan.layers) == 8 * 7 + 8 * 11
    assert (report.output_bytes, report.revision) == (plan.output_bytes, plan.revision)
    assert report.sqnr_db > 35
    assert read_json(tmp_path / "out", "tokenizer_config.json")
