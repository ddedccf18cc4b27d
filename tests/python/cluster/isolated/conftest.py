"""This folder is collected only within `run_isolated`: see ../test_cluster.py."""

import logging
import shutil
from pathlib import Path

import pytest

from local_cluster import is_isolated, local_cluster


def pytest_ignore_collect():
    return None if is_isolated() else True


@pytest.fixture(scope="session")
def cluster():
    """Two nodes of one CPU. The tests share a connection, so that workers import torch once."""
    import ray

    temporary = Path.home() / "temporary"
    temporary.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(temporary))
        with local_cluster(2) as cluster:
            ray.init(cluster.address, log_to_driver=False, logging_level=logging.ERROR)
            yield cluster
            ray.shutdown()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(Path.home() / ".cache/huggingface", ignore_errors=True)
    assert list(Path.home().glob("temporary/lowcast-*")) == []
