"""A conversion with data loses no finished block, and trusts no state but its own."""

import errno
import os
import shutil
import stat
from pathlib import Path

import pytest

from checkpoint_files import contents
from fitted_runs import write_narrow_text
from lowcast.checkpoint import quantize
from lowcast.checkpoint._with_data import blocks, state
from support import output_of
from text_models import save_model

STATE = Path("out.lowcast-partial/fitting")
OPTIONS = {"scheme": "w8a8-static", "data": "text.txt", "tokens": 256, "length": 64}
REFUSAL = r"out\.lowcast-partial: holds the unfinished work .* or delete this folder to start anew"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    save_model("llama", folder / "source")
    data = write_narrow_text(folder / "text.txt", 400)
    quantize(folder / "source", folder / "expected", **OPTIONS | {"data": data})
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(prepared, tmp_path, monkeypatch):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def interrupt(stage, block, **changes):
    def stop(*progress):
        if progress[:2] == (stage, block):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize("source", "out", **OPTIONS | changes, on_block=stop)


def resumed_blocks():
    return quantize("source", "out", **OPTIONS).fitting.resumed_blocks


def first_block(**changes):
    """Where a run would start. It goes no further."""

    def stop(stage, done, total):
        raise KeyboardInterrupt(done)

    with pytest.raises(KeyboardInterrupt) as stopped:
        quantize("source", "out", **OPTIONS | changes, on_block=stop)
    return stopped.value.args[0]


def assert_resumes(count):
    assert resumed_blocks() == count
    assert contents(Path("out")) == contents(Path("expected"))
    assert not STATE.parent.exists()


def test_rescaled_norms_outlast_an_interruption():
    options = OPTIONS | {"scheme": "w4a16"}
    assert quantize("source", "whole", **options).fitting.is_rescaled

    def stop(stage, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize("source", "out", **options, on_block=stop)
    assert quantize("source", "out", **options, device="cpu:0").fitting.resumed_blocks == 2
    assert contents(Path("out")) == contents(Path("whole"))


# The kill comes at the first flush after a file appears. The numbers are the blocks then finished.
KILL_POINTS = {
    "fitting/block-0/layers.safetensors": 0,
    "fitting/streams-2/seal": 1,
    "fitting/block-1/seal": 2,
    "fitting/result-held-out": 3,
    "output/model.safetensors": 3,
}
# Each conversion that is killed is a fork, so that torch is imported once.
KILLS = f"""
import os, signal
from lowcast.checkpoint import quantize

def flush_or_die(descriptor, real=os.fsync):
    if os.path.exists(f"{{name}}.lowcast-partial/{{point}}"):
        os.kill(os.getpid(), signal.SIGKILL)
    real(descriptor)

quantize("source", "whole", **{OPTIONS})
for number, point in enumerate({KILL_POINTS}):
    name = f"out-{{number}}"
    if not os.fork():
        os.fsync = flush_or_die
        quantize("source", name, **{OPTIONS})
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
    print(quantize("source", name, **{OPTIONS}).fitting.resumed_blocks)
"""


def test_after_a_kill_at_any_point_it_goes_on_and_gives_the_same_bytes():
    no_threads = {"OMP_NUM_THREADS": "1", "LOWCAST_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    resumed = output_of(KILLS, **no_threads).split()
    assert list(map(int, resumed)) == list(KILL_POINTS.values())
    for number in range(len(resumed)):
        assert contents(Path(f"out-{number}")) == contents(Path("whole"))


def test_ctrl_c_keeps_the_finished_blocks_in_private_and_only_the_last_streams():
    interrupt("fitting", 2)
    assert sorted(path.name for path in STATE.iterdir()) == ["block-0", "block-1", "streams-2"]
    assert stat.S_IMODE(STATE.stat().st_mode) == 0o700
    assert_resumes(2)


def test_blocks_that_the_driver_cannot_see_are_neither_deleted_nor_left_out(monkeypatch):
    """As when a worker saved them through another mount."""
    monkeypatch.setattr(state, "_SECONDS_TO_APPEAR", 0)
    seal = STATE / "block-1/seal"

    def hide(stage, done, total):
        if done == total:
            seal.rename("hidden")

    with pytest.raises(OSError, match=r"3 blocks were saved, and .* finds only 0 whole"):
        quantize("source", "out", **OPTIONS, on_block=hide)
    Path("hidden").rename(seal)
    assert_resumes(3)


def test_a_fit_that_is_still_going_is_not_said_to_be_deletable():
    def try_another(stage, done, total):
        if (stage, done) == ("fitting", 1):
            with pytest.raises(OSError, match="out: another conversion is writing it"):
                quantize("source", "out", "fp8")

    assert quantize("source", "out", **OPTIONS, on_block=try_another).written


def test_no_block_is_fitted_again_after_the_last(monkeypatch):
    interrupt("measuring", 1)
    assert not list(STATE.glob("streams*"))
    monkeypatch.delattr(blocks, "fit_block")
    assert_resumes(3)


def test_before_the_first_block_is_finished_nothing_is_left():
    interrupt("fitting", 0)
    assert not STATE.parent.exists()


def test_an_error_of_torch_names_the_block_and_keeps_those_before(monkeypatch):
    def fail_second(block, *arguments, real=blocks.fit_block, **options):
        if block.index == 1:
            raise RuntimeError("CUDA out of memory.\nTried to allocate")
        return real(block, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(blocks, "fit_block", fail_second)
        with pytest.raises(ValueError, match=r"cannot fit block 1: CUDA out of memory\. Tried"):
            resumed_blocks()
    assert_resumes(1)


@pytest.mark.parametrize(
    ("full_from", "count"), [("streams-2", 1), ("block-1", 1), ("result-held-out", 3)]
)
def test_after_a_full_disk_it_goes_on(monkeypatch, full_from, count):
    def until_full(*arguments, real=os.pwrite):
        if (STATE / full_from).exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", until_full)
        with pytest.raises(OSError, match=r"No space left.*run the same command"):
            resumed_blocks()
    assert_resumes(count)


@pytest.mark.parametrize(
    "damage",
    [
        lambda: os.truncate(next(STATE.glob("streams-2/rounded/*")), 100),
        lambda: (STATE / "block-0/layers.safetensors").unlink(),
        lambda: os.truncate(STATE / "block-1/seal", 100),
    ],
)
def test_a_torn_state_is_made_again(damage):
    interrupt("fitting", 2)
    damage()
    assert_resumes(0)


@pytest.mark.parametrize(
    "change",
    [
        {"length": 32},
        {"format": "ascend"},
        {"ignore": "o_proj", "force": True},
        {"scheme": "w8a8", "data": None, "tokens": None, "length": None},
    ],
)
def test_other_options_are_refused_and_cost_no_block(change):
    interrupt("fitting", 1)
    with pytest.raises(FileExistsError, match=REFUSAL):
        quantize("source", "out", **OPTIONS | change)
    assert_resumes(1)


@pytest.mark.parametrize(
    "change",
    [
        lambda: write_narrow_text(Path("text.txt"), 400, seed=1),
        lambda: Path("source/model.safetensors").touch(),
    ],
)
def test_other_text_or_other_weights_start_again_once_the_folder_is_deleted(change):
    interrupt("fitting", 1)
    change()
    with pytest.raises(FileExistsError, match=REFUSAL):
        resumed_blocks()
    shutil.rmtree(STATE.parent)
    assert first_block() == 0


@pytest.mark.parametrize(
    ("options", "stop"),
    [
        ({"scheme": "nvfp4", "kv_cache": "fp8"}, ("measuring", 1)),
        ({"scheme": "w4a16", "asymmetric": True, "size": "140kB"}, ("fitting", 2)),
    ],
)
def test_global_scales_zero_points_choices_and_caches_outlast_an_interruption(options, stop):
    assert len(quantize("source", "whole", **OPTIONS | options).schemes) == 1 + ("size" in options)
    interrupt(*stop, **options)
    stages = set()
    quantize("source", "out", **OPTIONS | options, on_block=lambda stage, *_: stages.add(stage))
    assert stages == {"fitting", "measuring"}
    assert contents(Path("out")) == contents(Path("whole"))


def test_a_cache_can_be_added_to_the_finished_blocks():
    interrupt("measuring", 1)
    report = quantize("source", "out", **OPTIONS, kv_cache="fp8")
    assert (report.fitting.resumed_blocks, report.kv_cache) == (3, "fp8")


def test_the_same_text_under_another_name_goes_on():
    interrupt("fitting", 2)
    assert first_block(data=Path("text.txt").rename("moved.txt")) == 2


def test_a_shard_that_was_written_without_data_is_not_taken(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("lowcast.checkpoint._run.destination.Destination.publish")
        with pytest.raises(AttributeError):
            quantize("source", "out", "w8a8")
    assert quantize("source", "out", **OPTIONS | {"scheme": "w8a8"}).resumed_shards == 0
