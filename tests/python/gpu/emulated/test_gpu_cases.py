"""What `make gpu-check` runs on a GPU, run here on the emulated one."""

from pathlib import Path

import pytest

import emulated_cuda
import gpu_cases
from gpu_cases import BadValuesOnTheGpu, NumPyInterface, TorchInterface  # noqa: F401


@pytest.fixture(autouse=True)
def _emulated_graphs(monkeypatch, request):
    if request.node.name == "test_the_gradient_of_pooling":
        pytest.skip("autograd's engine needs NVIDIA's driver for a GPU's tensors")
    monkeypatch.setattr(gpu_cases, "captured", emulated_cuda.captured)


def test_the_benchmark_times_every_case_with_events(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[4] / "bench")
    import gpu

    monkeypatch.setattr(gpu, "_TURNS", 1)
    monkeypatch.setattr(gpu, "_CALLS_PER_TURN", 1)
    gpu.main(["--shape", "128", "128"])
    lines = capsys.readouterr().out.splitlines()
    assert "on an emulated GPU, bfloat16 128x128" in lines[0]
    assert len(lines[4:]) == 9
