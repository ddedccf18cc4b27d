"""This folder is collected only under `pytest -p lowcast.npu`: see ../test_npu_device.py."""


def pytest_ignore_collect(config):
    return None if config.pluginmanager.has_plugin("lowcast.npu") else True
