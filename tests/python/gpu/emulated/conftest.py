"""This folder is collected only under `pytest -p emulated_cuda`: see ../test_gpu.py."""


def pytest_ignore_collect(config):
    return None if config.pluginmanager.has_plugin("emulated_cuda") else True
