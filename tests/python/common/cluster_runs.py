"""What the tests on a Ray cluster share."""

import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import ray

from checkpoint_files import contents
from fitted_runs import write_narrow_text
from lowcast import checkpoint
from text_models import save_model

# Four batches, and one more that is held out.
WITH_DATA = {"data": "text.txt", "tokens": 4096, "length": 64}


def save_runnable(family="llama", **changes):
    save_model(family, Path("source"), **changes)
    write_narrow_text(Path("text.txt"), 5000)


def assert_same_files(folder, expected):
    assert contents(Path(folder)) == contents(Path(expected))
    assert not Path(f"{folder}.lowcast-partial").exists()


def assert_as_good(folder, expected):
    """By the hidden state. A tiny model's divergence is that of a few tokens routed otherwise."""
    measured = checkpoint.evaluate("source", [folder, expected], "text.txt", length=64)
    ours, theirs = (each.quality.block_errors[-1] for each in measured.checkpoints)
    assert ours == pytest.approx(theirs, rel=0.1)


@contextmanager
def another_node(cluster, **options):
    node = cluster.add_node(**options)
    try:
        yield node
    finally:
        if node in cluster.worker_nodes:
            cluster.remove_node(node)
        wait_until(lambda: sum(each["Alive"] for each in ray.nodes()) == 2)


def kill_node(cluster, node):
    """With its workers, which would otherwise outlive it for a moment."""
    for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children():
        with suppress(psutil.Error):
            process.kill()
    cluster.remove_node(node, allow_graceful=False)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def busy_workers():
    return processes_named("ray::lowcast_task")


def processes_named(title):
    """Only among those of this test's own cluster."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                found.append(process)
    return found
