"""A hub model that is larger than the disk, taken a shard at a time."""

import errno
import signal
import threading
from pathlib import Path

import huggingface_hub
import pytest

from checkpoint_files import as_fp8, contents, fp8_settings, llama, projections, write_model
from fitted_runs import write_narrow_text
from foreign_checkpoints import awq, gptq, modelopt_nvfp4, write_foreign
from local_hub import LocalHub, _Handler
from lowcast import checkpoint
from lowcast._files import remote_pages, remote_shards
from text_models import save_model

SHARDS = [f"model-{number:05}-of-00020.safetensors" for number in range(1, 21)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with LocalHub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture
def twenty(hub):
    hub.commit("org/m", contents(write_model(Path("local"), llama(10, 256, 512), shards=20)))
    return hub


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(remote_shards, "_ROOM_PER_BYTE", 1 << 60)


def weights(folder):
    return {name: data for name, data in contents(Path(folder)).items() if name != "README.md"}


def cached_shards():
    return sorted(path.name for path in Path("cache").glob("*/snapshots/*/*.safetensors"))


def downloaded_shards(hub):
    return [name for name in hub.downloads if name.endswith(".safetensors")]


def shards_on_the_disk():
    """Whole or begun, anywhere but in the output."""
    return len(cached_shards()) + len(list(Path().glob("out*/scratch/*/download-*")))


@pytest.mark.parametrize("scheme", ["w8a8", "nvfp4a16"])
def test_two_shards_are_on_the_disk_at_most_and_each_is_downloaded_once(twenty, scheme):
    counts = []
    twenty.after_download = dict.fromkeys(SHARDS, lambda: counts.append(shards_on_the_disk()))
    checkpoint.quantize(
        "org/m", "out", scheme, on_progress=lambda *_: counts.append(shards_on_the_disk())
    )
    assert max(counts) == 2
    assert downloaded_shards(twenty) == SHARDS
    # Each fused set lies in several shards here, so its layers are read first for their scale.
    source_bytes = sum(map(len, contents(Path("local")).values()))
    assert sum(size for _, size in twenty.parts) < source_bytes * (
        0.15 if scheme == "w8a8" else 1.1
    )
    assert {path.name for path in Path().iterdir()} == {"cache", "local", "out"}
    assert cached_shards() == []
    checkpoint.quantize("local", "expected", scheme)
    assert weights("out") == weights("expected")


def test_the_next_shard_is_downloaded_while_this_one_is_converted(twenty):
    asked = threading.Event()
    twenty.after_download[SHARDS[1]] = asked.set

    def hold_the_first(done, _):
        assert not done or asked.wait(60)

    checkpoint.quantize("org/m", "out", "w8a8", on_progress=hold_the_first)


def test_what_the_cache_held_is_used_and_kept(twenty):
    held = {name: huggingface_hub.hf_hub_download("org/m", name) for name in SHARDS[3::4]}
    twenty.downloads.clear()
    checkpoint.quantize("org/m", "out", "w8a8")
    assert downloaded_shards(twenty) == [name for name in SHARDS if name not in held]
    assert cached_shards() == list(held)
    assert all(Path(path).read_bytes() == Path("local", x).read_bytes() for x, path in held.items())


@pytest.mark.parametrize("fills_the_cache", [False, True])
def test_a_run_that_goes_on_downloads_only_the_rest(twenty, fills_the_cache):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checkpoint.quantize("org/m", "out", "w8a8", on_progress=stop)
    assert shards_on_the_disk() == 0
    if fills_the_cache:
        huggingface_hub.snapshot_download("org/m")
    twenty.downloads.clear()
    resumed = checkpoint.quantize("org/m", "out", "w8a8").resumed_shards
    assert 5 < resumed < 15
    assert len(downloaded_shards(twenty)) == (0 if fills_the_cache else 20 - resumed)
    checkpoint.quantize("local", "expected", "w8a8")
    assert weights("out") == weights("expected")


def test_a_failed_download_names_its_shard_and_keeps_those_before(twenty):
    files = twenty.repositories["org/m"]["main"][1]
    lost = files[SHARDS[5]]
    twenty.after_download[SHARDS[0]] = lambda: files.pop(SHARDS[5])
    with pytest.raises(OSError, match=f"org/m: cannot download {SHARDS[5]}"):
        checkpoint.quantize("org/m", "out", "w8a8")
    files[SHARDS[5]] = lost
    assert checkpoint.quantize("org/m", "out", "w8a8").resumed_shards == 5


def test_a_cut_off_shard_is_refused_before_any_download(twenty):
    files = twenty.repositories["org/m"]["main"][1]
    files[SHARDS[-1]] = files[SHARDS[-1]][:-1]
    with pytest.raises(ValueError, match=f"org/m/{SHARDS[-1]}: the file is cut off"):
        checkpoint.quantize("org/m", "out", "w8a8")
    assert downloaded_shards(twenty) == []


def test_a_few_shards_pass_through_too_if_the_cache_has_no_room(hub, no_room):
    hub.commit("org/m", contents(write_model(Path("local"), llama(), shards=2)))
    checkpoint.quantize("org/m", "out", "w8a8")
    assert (len(downloaded_shards(hub)), cached_shards()) == (2, [])


def write_fp8(folder, shards):
    tensors = llama()
    stored, _ = as_fp8(tensors, [f"{name}.weight" for name in projections(tensors)])
    write_model(folder, stored, shards, quantization_config=fp8_settings())


@pytest.mark.parametrize(
    ("layout", "scheme"),
    [
        (gptq(signed=True), "w4a16"),
        (gptq(shuffled=True), "w8a8"),
        (awq(), "w4a16"),
        (modelopt_nvfp4(), "nvfp4a16"),
        (None, "fp8-block"),
    ],
)
@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_scales_may_lie_in_other_shards_than_their_codes(
    hub, monkeypatch, layout, scheme, ignores_ranges
):
    monkeypatch.setattr(remote_pages, "_PAGE", 1000)
    monkeypatch.setattr(remote_pages, "_MOST_KEPT", 20)
    if ignores_ranges:
        monkeypatch.setattr("local_hub._RANGE", "(?!)")
    write_foreign(Path("local"), layout, shards=5) if layout else write_fp8(Path("local"), 5)
    hub.commit("org/m", contents(Path("local")))
    for source, name in ("org/m", "out"), ("local", "expected"):
        checkpoint.quantize(source, name, scheme)
        checkpoint.dequantize(source, f"{name}-float")
    assert (weights("out"), weights("out-float")) == (
        weights("expected"),
        weights("expected-float"),
    )
    assert cached_shards() == []


def test_reading_along_a_file_takes_few_requests():
    data, requests = bytes(range(256)) * 80_000, []

    def request(file, start, stop):
        requests.append(start)
        return data[start:stop], len(data)

    pages, copy = remote_pages.RemotePages(request), memoryview(bytearray(len(data) + 5000))
    counts = [pages.read_into("a", copy[at : at + 5000], at) for at in range(0, len(data), 5000)]
    assert (sum(counts), copy[: len(data)]) == (len(data), data)
    assert len(requests) <= 12


@pytest.fixture
def runnable(hub):
    model = save_model("mixtral", Path("local"), num_hidden_layers=5)
    Path("local/model.safetensors").unlink()
    model.save_pretrained("local", max_shard_size="300KB")
    hub.commit("org/m", contents(Path("local")))
    write_narrow_text(Path("text.txt"), 400)
    return len(list(Path("local").glob("*.safetensors")))


def test_a_model_that_is_run_goes_into_the_cache_if_there_is_room(hub, runnable):
    checkpoint.quantize("org/m", "out", "w4a16", data="text.txt", length=64)
    assert len(cached_shards()) == len(downloaded_shards(hub)) == runnable > 3


def test_or_else_it_is_fitted_and_measured_a_block_at_a_time(hub, runnable, no_room, monkeypatch):
    monkeypatch.setattr(remote_pages, "_PAGE", 1000)
    monkeypatch.setattr(remote_pages, "_MOST_KEPT", 20)
    counts, options = [], {"data": "text.txt", "length": 64}
    report = checkpoint.quantize(
        "org/m", "out", "w4a16", **options, on_block=lambda *_: counts.append(shards_on_the_disk())
    )
    assert 0 < max(counts) < runnable
    assert len(downloaded_shards(hub)) <= 4 * runnable
    assert sum(size for _, size in hub.parts) < 0.1 * report.source_bytes
    assert report.held_out == checkpoint.quantize("local", "expected", "w4a16", **options).held_out
    assert weights("out") == weights("expected")
    streamed, local = (checkpoint.evaluate(each, "out", **options) for each in ("org/m", "local"))
    assert streamed.checkpoints == local.checkpoints
    assert cached_shards() == []


def test_eval_names_the_folder_that_is_full(hub, runnable, no_room, monkeypatch):
    def fill(self, file, *_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("lowcast._files.hub_requests.Commit.download_quietly", fill)
    with pytest.raises(ValueError, match=r"No space left on device; .* need room in TMPDIR"):
        checkpoint.evaluate("org/m", "local", "text.txt")


def test_size_needs_the_whole_model_at_hand(hub, runnable, no_room):
    with pytest.raises(ValueError, match="cache has no room for it; download it to a larger disk"):
        checkpoint.quantize("org/m", "out", "w4a16", data="text.txt", size="1GB")
    assert downloaded_shards(hub) == []


def test_ctrl_c_does_not_wait_for_the_download(twenty):
    has_returned, was_waiting = threading.Event(), []

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        was_waiting.append(not has_returned.wait(60))

    twenty.after_download[SHARDS[0]] = interrupt
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(remote_shards, "_SECONDS_TO_STOP", 0)
        checkpoint.quantize("org/m", "out", "w8a8")
    assert was_waiting == []
    has_returned.set()


def test_a_request_for_a_range_waits_out_the_hubs_rate_limit(twenty, monkeypatch):
    answer, waits = _Handler.do_GET, []

    def answer_unless_limited(handler):
        if SHARDS[3] in handler.path and sum(waits) < 200:
            return handler._send(429, {"RateLimit": '"resolvers";r=0;t=200'})
        return answer(handler)

    monkeypatch.setattr(_Handler, "do_GET", answer_unless_limited)
    monkeypatch.setattr("time.sleep", waits.append)
    assert checkpoint.quantize("org/m", "out", "w8a8", dry_run=True).layers


def test_an_error_that_quotes_the_token_is_told_without_it(twenty, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := "hf_a_token_of_this_test")

    def refuse(*_, **__):
        raise ValueError(f"cannot send {token}")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(OSError, match="cannot send TOKEN") as raised:
        checkpoint.quantize("org/m", "out", "w8a8")
    assert raised.value.__cause__ is None
    assert raised.value.__suppress_context__
