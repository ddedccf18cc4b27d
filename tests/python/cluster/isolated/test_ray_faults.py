"""Workers, nodes and drivers that die."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import ray

from checkpoint_files import contents, llama, write_model
from cluster_runs import (
    WITH_DATA,
    another_node,
    assert_as_good,
    assert_same_files,
    busy_workers,
    kill_node,
    processes_named,
    save_runnable,
    wait_until,
)
from local_hub import LocalHub
from lowcast import checkpoint

SHARDS = [f"model-{number:05}-of-00008.safetensors" for number in range(1, 9)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A task waits for its download, so a fault that the hub causes comes in mid-task."""
    with LocalHub(tmp_path / "cache", monkeypatch) as hub:
        hub.commit("org/m", contents(write_model(Path("source"), llama(4), shards=8)))
        checkpoint.quantize("org/m", "expected", "w8a8")
        hub.downloads.clear()
        yield hub


def kill_the_busy():
    for process in wait_until(busy_workers):
        process.kill()


def start(command, hub):
    arguments = [sys.executable, "-m", "lowcast", *command.split()]
    return subprocess.Popen(
        arguments, env=os.environ | {"HF_ENDPOINT": hub.url}, stdout=subprocess.PIPE, text=True
    )


def repeated_downloads(hub):
    return sum(name in SHARDS for name in hub.downloads) - len(SHARDS)


def test_dead_workers_cost_only_their_shards_and_the_report_stays_json(hub):
    hub.after_download[SHARDS[4]] = kill_the_busy
    child = start("quantize org/m out --scheme w8a8 --ray auto --json", hub)
    assert json.loads(child.communicate()[0])["written"]
    assert_same_files("out", "expected")
    assert 1 <= repeated_downloads(hub) <= 2


def test_a_dead_node_costs_only_its_shard(cluster, hub):
    with another_node(cluster) as node:
        # Three downloads that wait for each other are on three nodes.
        together = threading.Barrier(3, lambda: kill_node(cluster, node))

        def delay(name):
            if name in SHARDS and node in cluster.worker_nodes:
                together.wait(120)

        hub.before_download = delay
        assert checkpoint.quantize("org/m", "out", "w8a8", ray="auto").cluster.nodes == 3
    assert_same_files("out", "expected")
    assert repeated_downloads(hub) == 1


@pytest.mark.large
def test_a_shard_that_always_kills_its_worker_ends_the_run(hub):
    hub.before_download = lambda name: name == SHARDS[-1] and kill_the_busy()
    with pytest.raises(ConnectionError, match="a worker died 4 times at the same work"):
        checkpoint.quantize("org/m", "out", "w8a8", ray="auto")
    del hub.before_download
    assert checkpoint.quantize("org/m", "out", "w8a8").resumed_shards >= 6


@pytest.mark.large
def test_so_does_one_that_ray_kills_for_lack_of_memory(cluster, hub):
    # Only the new node is free, and by its threshold any task takes too much.
    holders = [hold(1) for _ in range(2)]
    settings = {"RAY_memory_usage_threshold": "0.001", "RAY_memory_monitor_refresh_ms": "100"}
    hub.before_download = lambda name: name in SHARDS and time.sleep(5)
    with another_node(cluster, env_vars=settings), pytest.raises(ConnectionError, match="4 times"):
        checkpoint.quantize("org/m", "out", "w8a8", ray="auto")
    del holders


def test_the_actor_that_carries_progress_may_die(hub):
    def kill_it():
        killed.extend(wait_until(lambda: processes_named("ray::Post")))
        for process in killed:
            process.kill()

    killed, hub.after_download[SHARDS[2]] = [], kill_it
    checkpoint.quantize("org/m", "out", "w8a8", ray="auto")
    assert killed
    assert_same_files("out", "expected")


def hold(cpus):
    """Other work, which lasts as long as the result does."""
    actor = ray.remote(num_cpus=cpus)(type("Other", (), {})).remote()
    ray.get(actor.__ray_ready__.remote())
    return actor


def test_a_fit_takes_what_other_work_leaves(caplog, monkeypatch):
    monkeypatch.setattr("lowcast.checkpoint._run.on_ray.capacity._SECONDS_TO_SETTLE", 1)
    save_runnable(num_hidden_layers=1)
    other = hold(0.1)
    report = fit("out", ray="auto")
    ray.kill(other)
    assert "Other work holds a part of the cluster. Workers: 1." in caplog.text
    assert report.cluster.exchanged_bytes == 0
    assert all(layer.fitted for layer in report.layers)


def test_a_killed_driver_goes_on_without_ray(hub):
    def kill_the_driver():
        wait_until(lambda: len(list(Path("out.lowcast-partial").glob("*.json"))) == 7)
        child.kill()

    hub.after_download[SHARDS[-1]] = kill_the_driver
    child = start("quantize org/m out --scheme w8a8 --ray auto", hub)
    child.communicate()
    assert child.returncode == -9
    assert checkpoint.quantize("org/m", "out", "w8a8").resumed_shards == 7
    assert_same_files("out", "expected")
    # The next run on a node removes what a killed task left there.
    wait_until(lambda: not busy_workers())
    checkpoint.quantize("source", "another", "w8a8", ray="auto", dry_run=True)


def once_after(stage, block, action):
    """An `on_block` that also keeps what it was told."""

    def on_block(*progress):
        on_block.seen.append(progress[:2])
        if progress[0] == stage and progress[1] >= block and not on_block.is_done:
            on_block.is_done = True
            action()

    on_block.seen, on_block.is_done = [], False
    return on_block


def fit(name, **options):
    return checkpoint.quantize("source", name, "w4a16", **WITH_DATA, **options)


def test_a_dead_worker_costs_the_fit_a_block_and_changes_no_byte(caplog):
    save_runnable(num_hidden_layers=12)
    fit("expected", ray="auto")
    first_block = Path("out.lowcast-partial/fitting/block-0/seal")
    stamps = set()

    def kill_one():
        stamps.add(first_block.stat().st_mtime_ns)
        max(busy_workers(), key=lambda process: process.pid).kill()

    on_block = once_after("fitting", 1, kill_one)
    fit(
        "out",
        ray="auto",
        on_block=on_block,
        on_progress=lambda *_: stamps.add(first_block.stat().st_mtime_ns),
    )
    assert "A worker died" in caplog.text
    assert len(stamps) == 1
    assert on_block.seen == sorted(set(on_block.seen))
    assert_same_files("out", "expected")


@pytest.mark.large
def test_after_a_node_dies_the_others_share_its_text(cluster, caplog):
    save_runnable(num_hidden_layers=12)
    with another_node(cluster) as node:
        on_block = once_after("fitting", 1, lambda: kill_node(cluster, node))
        report = fit("out", ray="auto", on_block=on_block)
    assert "A worker died" in caplog.text
    assert {layer.tokens for layer in report.layers} == {WITH_DATA["tokens"]}
    fit("expected")
    assert_as_good("out", "expected")


@pytest.mark.large
def test_a_dead_worker_costs_eval_only_its_share(caplog):
    save_runnable(num_hidden_layers=40)
    checkpoint.quantize("source", "out", "w4a16")
    arguments, options = ("source", "out", "text.txt"), {"length": 64, "ray": "auto"}
    on_block = once_after("measuring", 1, lambda: busy_workers()[0].kill())
    disturbed = checkpoint.evaluate(*arguments, **options, on_block=on_block)
    assert caplog.text.count("Its task is given to another") == 1
    assert disturbed == checkpoint.evaluate(*arguments, **options)


@pytest.mark.parametrize(
    ("first", "then"), [(None, "auto"), pytest.param("auto", None, marks=pytest.mark.large)]
)
def test_a_fit_goes_on_with_another_number_of_workers(first, then):
    def interrupt():
        raise KeyboardInterrupt

    save_runnable(num_hidden_layers=12)
    with pytest.raises(KeyboardInterrupt):
        fit("out", ray=first, on_block=once_after("fitting", 1, interrupt))
    report = fit("out", ray=then)
    assert 1 <= report.fitting.resumed_blocks < 12
    assert {layer.tokens for layer in report.layers} == {WITH_DATA["tokens"]}
    fit("expected")
    assert_as_good("out", "expected")
