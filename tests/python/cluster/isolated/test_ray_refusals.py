"""Clusters and nodes that are refused before any work."""

import ctypes
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from checkpoint_files import llama, write_model
from cluster_runs import WITH_DATA, another_node, save_runnable
from lowcast import checkpoint

NEW_MOUNTS, PRIVATE_TREE = 0x20000, 0x44000


def refusal(source="source", destination="shared/out", **options):
    progress = []
    with pytest.raises(ValueError) as raised:
        checkpoint.quantize(
            source, destination, "w8a8", **{"ray": "auto"} | options, on_progress=progress.append
        )
    assert not progress
    assert not list(Path().glob(f"{destination}*"))
    return str(raised.value)


@contextmanager
def node_that_lacks(cluster, folder):
    """It has an empty folder there. Mounts belong to a thread, and pass to its processes."""
    libc = ctypes.CDLL(None)

    def hide():
        return (
            libc.unshare(NEW_MOUNTS)
            or libc.mount(None, b"/", None, ctypes.c_ulong(PRIVATE_TREE), None)
            or libc.mount(b"none", bytes(folder.absolute()), b"tmpfs", ctypes.c_ulong(0), None)
        )

    with ThreadPoolExecutor(1) as thread:
        if thread.submit(hide).result():
            pytest.skip("this system allows no mount namespace")
        node = another_node(cluster)
        with mock.patch("ray._private.utils.set_sigterm_handler"):  # Only the main thread may.
            thread.submit(node.__enter__).result()
        try:
            yield thread
        finally:
            node.__exit__(None, None, None)


def test_a_folder_that_one_node_does_not_share(cluster, tmp_path):
    write_model(Path("source"), llama())
    write_model(Path("shared/source"), llama())
    with node_that_lacks(cluster, Path("shared")) as there:
        assert f"cannot write in {tmp_path}/shared (No such file or directory)" in refusal()
        assert f"cannot read {tmp_path}/shared/source/model" in refusal("shared/source", "out")
        there.submit(write_model, tmp_path / "shared/source", llama()).result()
        there.submit(os.utime, tmp_path / "shared/source/model.safetensors", (0, 0)).result()
        assert "has another file at" in refusal("shared/source", "out")


def test_a_node_with_another_lowcast_or_none(cluster, tmp_path):
    write_model(Path("source"), llama())
    # Its workers run this as they start.
    Path("sitecustomize.py").write_text(
        "import os, sys\n"
        f"if os.path.exists({str(tmp_path / 'none')!r}): sys.modules['lowcast'] = None\n"
        "else: import lowcast; lowcast.__version__ = '0.0.1'\n"
    )
    with another_node(cluster, env_vars={"PYTHONPATH": str(tmp_path)}) as node:
        assert f"({node.node_id[:8]}) has lowcast 0.0.1 (code " in refusal()
    Path("none").touch()
    with another_node(cluster, env_vars={"PYTHONPATH": str(tmp_path)}):
        assert "has no lowcast that can be imported, and this machine has lowcast" in refusal()


def test_devices_that_the_cluster_cannot_give():
    save_runnable()
    assert refusal(**WITH_DATA, device="cuda").endswith("no node of the Ray cluster has a GPU")
    assert refusal(**WITH_DATA, device="cuda:1").endswith("--device is cuda, not cuda:1")


@pytest.mark.large
@pytest.mark.skipif(torch.cuda.is_available(), reason="the node's GPU is to be a false claim")
def test_only_the_workers_use_the_gpu(cluster):
    save_runnable()
    with another_node(cluster, num_gpus=1):
        options = WITH_DATA | {"device": "cuda", "ray": "auto"}
        plan = checkpoint.quantize("source", "out", "w8a8", **options, dry_run=True)
        assert (plan.cluster.nodes, plan.cluster.workers) == (1, 1)
        assert "cannot use the device 'cuda'" in refusal(**options)


@pytest.mark.parametrize("address", ["", "local", "nowhere", "ray://127.0.0.1:10001"])
def test_what_is_no_address_of_a_head(address):
    assert "--ray takes auto or the head's HOST:PORT" in refusal(ray=address)


def test_an_address_at_which_nothing_answers():
    write_model(Path("source"), llama())
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "this process has joined the cluster at" in refusal(ray=address)
        command = f"quantize source out --scheme w8a8 --ray {address}".split()
        child = subprocess.run(
            [sys.executable, "-m", "lowcast", *command], capture_output=True, text=True, check=False
        )
    assert child.returncode == 1
    assert child.stderr.startswith(f"lowcast: error: --ray {address}: no cluster answers at")
