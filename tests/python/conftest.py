"""What all tests share: fixtures for the process-wide settings, and configuration."""

import sys

import pytest
from hypothesis import HealthCheck, settings

import lowcast

# The same examples on every run. A fixture here holds a setting, so examples may share it.
settings.register_profile(
    "lowcast",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("lowcast")


def pytest_runtest_setup(item):
    if item.path.name.startswith("test_onnx_") and sys.version_info < (3, 11):
        pytest.skip("the onnx extra needs ONNX Runtime 1.24, which needs Python 3.11")


@pytest.fixture
def restored_settings():
    """Lets a test change the instruction set and the thread count."""
    target, threads = lowcast.active_target(), lowcast.get_num_threads()
    yield
    lowcast.set_target(target)
    lowcast.set_num_threads(threads)


@pytest.fixture(params=[*lowcast.targets(), "reference"])
def target(request, restored_settings):
    """Runs a test on each instruction set of this machine, and on the scalar reference."""
    lowcast.set_target(request.param)
    return request.param
