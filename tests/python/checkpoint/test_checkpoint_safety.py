"""Nothing is lost: the source, an earlier output, or the work done before an interruption."""

import errno
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoint_files import (
    DOWN_PROJ,
    INDEX,
    SCHEMES,
    contents,
    llama,
    projections,
    read_tensors,
    write_calibration,
    write_model,
    write_zeros,
)
from lowcast._files import safetensors
from lowcast.checkpoint import dequantize, quantize
from support import output_of, run_python

SHARD = "model-00002-of-00003.safetensors"
WEIGHT = f"{DOWN_PROJ}.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4\n"
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_model(Path("models/source"), llama(layers=2), shards=3)
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def expected(source):
    """The report and the files of a run that nothing interrupts."""
    return quantize(source, "models/expected", "w8a8"), contents(Path("models/expected"))


def left():
    return sorted({path.name for path in Path().iterdir()} - {"models"})


def interrupt(convert, *arguments, **options):
    """Ctrl-C, once the last shard is all but written."""

    def on_progress(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(*arguments, on_progress=on_progress, **options)


def assert_resumes(source, expected, shards, **options):
    progress = []
    report = quantize(source, "out", "w8a8", on_progress=lambda *p: progress.append(p), **options)
    assert report.resumed_shards == shards
    assert (report.layers, contents(Path("out"))) == (expected[0].layers, expected[1])
    assert (progress[0][0] > 0) == (shards > 0)
    assert progress == sorted(progress)
    assert progress[-1] == (report.source_bytes, report.source_bytes)
    assert left() == ["out"]


def test_an_existing_destination_needs_force(source, expected):
    before, old = contents(source), contents(write_model(Path("out"), llama()))
    with pytest.raises(FileExistsError, match="out: exists already; --force"):
        quantize(source, "out", "w8a8")
    interrupt(quantize, source, "out", "w8a8", force=True)
    assert contents(Path("out")) == old
    assert_resumes(source, expected, 2, force=True)
    assert contents(source) == before


def test_force_replaces_an_empty_folder_and_any_earlier_output(source, expected):
    (source / "notes.pdf").write_text("notes")
    Path("out").mkdir()
    quantize(source, "out", "w8a8", format="ascend", copy="notes.pdf", force=True)
    quantize(source, "out", "fp8", copy="notes.pdf", force=True)
    Path("out/notes.pdf").rename("out/.DS_Store")
    assert_resumes(source, expected, 0, force=True)


@pytest.mark.parametrize("beside_a_model", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "thesis.txt",
        ".git/HEAD",
        "eval/a/b.json",
        "adapter_model.safetensors",
        "optimizer.pt",
        "thesis-notice.pdf",
        "word2vec.model",
        "my_draft.safetensors",
        "modeling_mine.py",
    ],
)
def test_force_never_costs_other_work(source, name, beside_a_model):
    if beside_a_model:
        write_model(Path("out"), llama())
    Path("out", name).parent.mkdir(parents=True, exist_ok=True)
    Path("out", name).write_text("years of work")
    before = contents(Path("out"))
    cause = f"out: holds {name} {'beside its model' if beside_a_model else 'and no model'}"
    with pytest.raises(FileExistsError, match=cause):
        quantize(source, "out", "w8a8", force=True, on_plan=pytest.fail)
    assert (contents(Path("out")), left()) == (before, ["out"])


def test_force_never_costs_a_file_or_a_folder_that_only_has_a_models_names(source):
    Path("file").write_text("work")
    Path("app").mkdir()
    for name in ("config.json", "README.md"):
        Path("app", name).write_text("{}")
    for name, cause in [("file", "not a folder"), ("app", "and no model")]:
        with pytest.raises(FileExistsError, match=cause):
            quantize(source, name, "w8a8", force=True)


def test_force_never_costs_work_that_is_saved_meanwhile(source, expected):
    write_model(Path("out"), llama())
    thesis = Path("out/thesis.txt")
    with pytest.raises(FileExistsError, match=r"holds thesis\.txt"):
        quantize(source, "out", "w8a8", force=True, on_progress=lambda *_: thesis.touch())
    thesis.unlink()
    assert_resumes(source, expected, 3, force=True)


@pytest.mark.parametrize("names", [["thesis.txt"], ["output/thesis.txt"], ["lock", "thesis.txt"]])
def test_a_foreign_folder_with_the_work_folders_name_is_kept(source, names):
    folder = Path("out.lowcast-partial")
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    with pytest.raises(FileExistsError, match=r"lowcast-partial: .* holds something else"):
        quantize(source, "out", "w8a8", force=True)
    assert sorted(contents(folder)) == names


def test_a_link_with_the_work_folders_name_is_not_followed(source):
    Path("elsewhere").mkdir()
    Path("out.lowcast-partial").symlink_to("elsewhere")
    with pytest.raises(FileExistsError, match="holds something else"):
        quantize(source, "out", "w8a8")


@pytest.mark.parametrize(
    ("destination", "cause"),
    [
        ("models/source", "is or holds the input"),
        ("models/../models/source/", "is or holds the input"),
        ("models", "is or holds the input"),
        ("link", "is or holds the input"),
        ("models/source/config.json", "inside the source"),
        ("link/new", "inside the source"),
        ("", "empty string"),
    ],
)
def test_force_never_costs_the_source(source, destination, cause):
    Path("link").symlink_to(source)
    before = contents(source)
    with pytest.raises(ValueError, match=cause):
        quantize(source, destination, "w8a8", force=True)
    assert contents(source) == before


def test_force_never_costs_what_the_source_links_to_or_the_calibration(source):
    Path("links").mkdir()
    for path in source.iterdir():
        Path("links", path.name).symlink_to(path.resolve())
    with pytest.raises(ValueError, match="is or holds the input links/"):
        quantize("links", source, "w8a8", force=True)
    Path("out").mkdir()
    scales = write_calibration("out/s.json", dict.fromkeys(projections(llama(2)), (-1, 1)))
    with pytest.raises(ValueError, match=r"is or holds the input out/s\.json"):
        quantize(source, "out", "w8a8-static", calibration=scales, force=True)


def test_a_folder_that_appears_meanwhile_is_kept(source):
    with pytest.raises(FileExistsError):
        quantize(source, "out", "w8a8", on_progress=lambda *_: Path("out").mkdir(exist_ok=True))
    assert not contents(Path("out"))


def test_a_second_conversion_to_the_same_place_is_refused(source, expected):
    def second(*_):
        with pytest.raises(OSError, match="out: another conversion is writing it"):
            quantize(source, "out", "fp8")

    quantize(source, "out", "w8a8", on_progress=second)
    assert contents(Path("out")) == expected[1]


KILLED_HALF_WAY = """
import os, signal
from lowcast.checkpoint import quantize

def on_progress(done, total):
    if 2 * done > total:
        os.kill(os.getpid(), signal.SIGKILL)

quantize("{}", "out", "w8a8", on_progress=on_progress)
"""


def test_after_a_kill_it_goes_on_and_gives_the_same_bytes(source, expected):
    assert run_python(KILLED_HALF_WAY.format(source)).returncode == -signal.SIGKILL
    assert left() == ["out.lowcast-partial"]
    assert not list(Path("out.lowcast-partial").rglob("config.json"))
    assert_resumes(source, expected, 1)


def test_a_kill_between_the_two_renames_loses_neither_folder(source, expected):
    old = contents(write_model(Path("out"), llama()))
    script = f"""
    import os, pathlib
    from lowcast.checkpoint import quantize

    rename = pathlib.Path.rename
    pathlib.Path.rename = lambda *paths: (rename(*paths), os._exit(9))
    quantize("{source}", "out", "w8a8", force=True)
    """
    assert run_python(script).returncode == 9
    with pytest.raises(FileExistsError):
        quantize(source, "out", "w8a8")
    assert contents(Path("out")) == old
    assert_resumes(source, expected, 3, force=True)


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_after_a_full_disk_it_goes_on(source, expected, monkeypatch, call):
    real = getattr(os, call)

    def until_a_shard_is_done(*arguments):
        if list(Path("out.lowcast-partial").glob("*.json")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, until_a_shard_is_done)
        with pytest.raises(OSError, match=r"No space left.*run the same command"):
            quantize(source, "out", "w8a8")
    assert left() == ["out.lowcast-partial"]
    assert not list(Path().rglob("*.tmp"))
    assert_resumes(source, expected, 1)


def change_a_weight(source):
    """In place, and with the file's times set back."""
    status = (source / SHARD).stat()
    with (source / SHARD).open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x80\x3f")
    os.utime(source / SHARD, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "a weight": change_a_weight,
    "the config": lambda source: (source / "config.json").write_text('{"dtype": "float16"}'),
    "the scheme": lambda _: {"scheme": "mxfp4"},
    "the group size": lambda _: {"group_size": 64},
    "what is ignored": lambda _: {"ignore": ["down_proj"]},
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_starts_again_after_a_change_of(source, change):
    interrupt(quantize, source, "out", "w4a16")
    changed = CHANGES[change](source)
    options = {"scheme": "w4a16"} | (changed if isinstance(changed, dict) else {})
    assert quantize(source, "out", **options).resumed_shards == 0
    quantize(source, "fresh", **options)
    assert contents(Path("out")) == contents(Path("fresh"))


@pytest.mark.parametrize(("high", "resumed"), [(1, 2), (2, 0)])
def test_a_calibration_counts_by_its_content(source, high, resumed):
    first = write_calibration("a.json", dict.fromkeys(projections(llama(2)), (-1, 1)))
    second = write_calibration("b.json", dict.fromkeys(projections(llama(2)), (-1, high)))
    interrupt(quantize, source, "out", "w8a8-static", calibration=first)
    assert quantize(source, "out", "w8a8-static", calibration=second).resumed_shards == resumed


@pytest.mark.parametrize("damaged", [f"output/{SHARD}", f"{SHARD}.json"])
def test_a_damaged_leftover_is_written_again(source, expected, damaged):
    interrupt(quantize, source, "out", "w8a8")
    os.truncate(f"out.lowcast-partial/{damaged}", 20)
    assert_resumes(source, expected, 1)


def test_dequantize_goes_on_too(expected):
    interrupt(dequantize, "models/expected", "out")
    assert dequantize("models/expected", "out").resumed_shards == 2
    dequantize("models/expected", "fresh")
    assert contents(Path("out")) == contents(Path("fresh"))


def test_a_source_that_changes_meanwhile_is_refused(source):
    with pytest.raises(ValueError, match="the source changed while it was read"):
        quantize(source, "out", "w8a8", on_progress=lambda *_: change_a_weight(source))
    assert not left()


@pytest.mark.parametrize(
    ("name", "resumed"), [("config.json", 0), (INDEX, 0), ("tokenizer.json", 3)]
)
def test_so_is_any_other_file_that_is_edited_meanwhile(source, name, resumed):
    def edit(*_):
        with (source / name).open("a") as file:
            file.write(" ")

    with pytest.raises(ValueError, match=rf"changed while it was read \({name}\)"):
        quantize(source, "out", "w8a8", on_progress=edit)
    assert not Path("out").exists()
    assert quantize(source, "out", "w8a8").resumed_shards == resumed


def test_a_config_that_is_edited_after_the_plan_is_refused(source):
    with pytest.raises(ValueError, match=r"changed while it was read \(config\.json\)"):
        quantize(source, "out", "w8a8", on_plan=lambda _: CHANGES["the config"](source))


@pytest.mark.parametrize("error", [ValueError, OSError, MemoryError])
def test_finished_shards_survive_any_error(source, expected, error):
    def fail_at_the_end(done, total):
        if done == total:
            raise error

    with pytest.raises(error):
        quantize(source, "out", "w8a8", on_progress=fail_at_the_end)
    assert_resumes(source, expected, 2)


def replace_in(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


DAMAGE = {
    f"{SHARD}: the file is cut off: tensor": lambda f: os.truncate(f / SHARD, 50_000),
    f"{SHARD}: tensor .* but the header gives it": lambda f: replace_in(
        f / SHARD, b"[128,128]", b"[128,256]"
    ),
    "index.json: the shard '../model-.*' is outside": lambda f: replace_in(
        f / INDEX, b'"model-', b'"../model-'
    ),
    f"No such file.*{SHARD}": lambda f: (f / SHARD).unlink(),
    "source: no config.json": lambda f: (f / "config.json").unlink(),
    "config.json: not valid JSON": lambda f: (f / "config.json").write_text("{,}"),
    "config.json: not a JSON object": lambda f: (f / "config.json").write_text("[]"),
    "config.json: nested over the limit of 64": lambda f: (f / "config.json").write_text(
        '{"text_config":' * 600 + "{}" + "}" * 600
    ),
    "config.json: nested over": lambda f: (f / "config.json").write_text("[" * 100_000),
    "config.json: over the limit of 100 MB": lambda f: os.truncate(f / "config.json", 10**10),
    "index.json: over the limit of 2,000,000 JSON values": lambda f: (f / INDEX).write_text(
        "[" + "[]," * 1_000_000
    ),
    "config.json: this is a Git LFS": lambda f: (f / "config.json").write_text(LFS_POINTER),
    "index.json: this is a Git LFS": lambda f: (f / INDEX).write_text(LFS_POINTER),
    "tokenizer.json: this is a Git LFS": lambda f: (f / "tokenizer.json").write_text(LFS_POINTER),
    "tokenizer.model: a broken link": lambda f: (f / "tokenizer.model").symlink_to("gone"),
    "vocab.txt: .* not a regular file": lambda f: os.mkfifo(f / "vocab.txt"),
    "num_attention_heads in config.json must be whole": lambda f: (f / "config.json").write_text(
        '{"model_type": "llama", "num_attention_heads": NaN}'
    ),
    "README.md: over the limit of 5 MB": lambda f: (f / "README.md").write_bytes(bytes(6 * 10**6)),
    "configuration_files in config.json": lambda f: (f / "config.json").write_text(
        '{"configuration_files": ["config.4.0.0.json"]}'
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_source_is_refused_by_name(source, cause):
    DAMAGE[cause](source)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        quantize(source, "out", "w8a8")
    assert not left()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_nan_and_inf_are_refused_by_tensor(scheme, value):
    tensors = llama()
    tensors[WEIGHT][-1, -1] = value
    with pytest.raises(ValueError, match=f"safetensors: tensor '{WEIGHT}' holds NaN or Inf"):
        quantize(write_model(Path("models/bad"), tensors), "out", scheme)
    assert not left()


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_so_are_they_in_a_weight_that_is_only_copied_but_not_in_a_mask(dtype, value):
    bad = np.array([-1, value, 0], dtype)
    with pytest.raises(ValueError, match=r"'model\.norm\.weight' holds NaN or Inf"):
        quantize(write_model(Path("bad"), llama() | {"model.norm.weight": bad}), "out", "w8a8")
    quantize(write_model(Path("good"), llama() | {"causal_mask": bad}), "out", "w8a8")
    assert read_tensors("out")["causal_mask"].tobytes() == bad.tobytes()


def test_a_dry_run_reads_only_headers_and_writes_nothing(source, expected, monkeypatch):
    monkeypatch.setattr(safetensors.Tensor, "_read", lambda *_: pytest.fail("a tensor was read"))
    plan = quantize(source, "out", "w8a8", dry_run=True)
    assert (plan.written, plan.sqnr_db, left()) == (False, None, [])
    assert (plan.output_bytes, plan.kept) == (expected[0].output_bytes, expected[0].kept)


def peak_mib(calls):
    """Of a process in which PyTorch cannot be imported."""
    script = f"""
    import sys
    sys.modules.update(torch=None, transformers=None, safetensors=None, compressed_tensors=None)
    from lowcast.checkpoint import dequantize, quantize
    {calls}
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    return int(output_of(script, LOWCAST_NUM_THREADS="2")) / 1024


@needs_proc
def test_memory_does_not_grow_with_a_tensor():
    calls = "quantize('{0}', '{0}-q', 'w4a16'); dequantize('{0}-q', '{0}-f')"
    for name, rows in [("small", 1024), ("large", 16384)]:  # 16 and 256 MiB.
        write_zeros(Path(name), [{WEIGHT: (rows, 8192)}])
    small, large = (peak_mib(calls.format(name)) for name in ("small", "large"))
    assert large < min(small + 24, 128)


@needs_proc
@pytest.mark.large
def test_memory_for_a_model_of_140_000_tensors():
    """The counts of DeepSeek-V3's largest relatives."""
    kinds = [f"{expert}.{kind}_proj" for expert in range(768) for kind in ("gate", "up", "down")]
    shards = [
        {f"model.layers.{layer}.mlp.experts.{kind}.weight": (8, 128) for kind in kinds}
        for layer in range(61)
    ]
    write_zeros(Path("many"), shards)
    assert peak_mib("quantize('many', 'out', 'w4a16')") < 512
    assert peak_mib("dequantize('out', 'float')") < 512


@needs_proc
@pytest.mark.large
def test_4_gib_in_512_mib_with_a_kill_half_way():
    shards = [{f"model.layers.{n}.mlp.up_proj.weight": (65536, 8192)} for n in range(4)]
    write_zeros(Path("models/large"), shards)
    assert run_python(KILLED_HALF_WAY.format("models/large")).returncode == -signal.SIGKILL
    assert left() == ["out.lowcast-partial"]
    assert peak_mib("assert quantize('models/large', 'out', 'w8a8').resumed_shards == 2") < 512
    assert json.loads(Path("out", INDEX).read_text())["metadata"]["total_size"] > 2**31
