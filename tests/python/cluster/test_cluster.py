"""Runs the tests in isolated/, which start Ray, where it can reach nothing. The rest need none."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoint_files import llama, write_model
from local_cluster import run_isolated
from lowcast.checkpoint._run.on_ray.layout import Node, choose_layout
from lowcast.checkpoint._worker import Worker
from support import output_of

FOLDER = Path(__file__).parent / "isolated"


@pytest.mark.parametrize("marks", ["not large", pytest.param("large", marks=pytest.mark.large)])
def test_on_a_real_cluster(marks):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, FOLDER]
    child = run_isolated(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if child.returncode != 0:
        pytest.fail(child.stdout, pytrace=False)


def test_ray_is_imported_only_when_it_is_asked_for(tmp_path):
    source = write_model(tmp_path / "source", llama())
    printed = output_of(f"""
        import sys
        from lowcast._cli import main
        assert main(["quantize", "{source}", "{tmp_path}/a", "--scheme", "w8a8"]) == 0
        import lowcast.checkpoint._with_data.fitter
        assert "ray" not in sys.modules
        sys.modules["ray"], sys.stderr = None, sys.stdout
        assert main(["dequantize", "{tmp_path}/a", "{tmp_path}/b", "--ray", "auto"]) == 1
    """)
    assert printed.endswith("--ray needs ray: pip install 'lowcast[ray]'")


def test_the_isolated_tests_have_only_a_loopback_interface():
    if not any(map(_can_unshare, ([], ["--map-root-user"]))):
        pytest.skip("this system allows no network namespace")
    script = "import socket; print(*(name for _, name in socket.if_nameindex() if _is_up(name)))"
    helper = "import fcntl; _is_up = lambda name: fcntl.ioctl(socket.socket(), 0x8913, "
    helper += "name.encode().ljust(40, b'\\0'))[16] & 1\n"
    child = run_isolated([sys.executable, "-c", helper + script], capture_output=True, text=True)
    assert child.stdout.split() == ["lo"], (child.stderr, socket.if_nameindex())


def _can_unshare(options):
    command = ["sh", "-c", f"unshare --net {' '.join(options)} true"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize(
    ("sizes", "device", "threads", "workers"),
    [
        ([(1, 0), (1, 0)], None, 1, 2),
        ([(64, 0), (64, 0)], None, 8, 16),
        ([(12, 0)], None, 6, 2),
        ([(2, 0), (64, 0), (64, 0)], "cpu", 64, 2),
        ([(63, 0), (64, 0)], "cpu", 63, 2),
        ([(4, 0), (4, 0), (4, 0), (8, 0)], "cpu", 4, 5),
        ([(4, 0), (96, 8), (96, 8)], "cuda", 12, 16),
        ([(2, 4)], "cuda", 1, 2),
    ],
)
def test_workers_have_one_size(sizes, device, threads, workers):
    nodes = [Node("", "", cpus, gpus) for cpus, gpus in sizes]
    layout = choose_layout(nodes, device)
    assert (layout.threads, layout.places(nodes)) == (threads, workers)
    assert layout.options()["num_gpus"] == (device == "cuda")


@pytest.mark.parametrize("count", [1, 2, 3, 7, 12])
@pytest.mark.parametrize("sizes", [[5], [4] * 7, [1024] * 9 + [17, 300, 1], [1, 1, 1, 900]])
def test_the_shares_follow_each_other_and_are_about_equal(sizes, count):
    shares = [Worker(Path(), print, rank, count).share(sizes) for rank in range(count)]
    numbers = range(len(sizes))
    assert [number for share in shares for number in numbers[share]] == list(numbers)
    assert all(abs(sum(sizes[share]) - sum(sizes) / count) <= max(sizes) for share in shares)
