"""Calibration over two real processes."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import lowcast.torch as lt
from lowcast import Calibrator
from support import normal

WORKER = """
import datetime, pickle, sys
import numpy as np, torch.distributed as dist
import lowcast.torch as lt
from lowcast import Calibrator

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group(
    "gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), world_size=2, rank=rank
)
own = Calibrator().update(np.load(f"{folder}/{rank}.npy"))
named = {"both": own, f"only {rank}": Calibrator("minmax").update([rank])}
results = {"one": lt.merge_across_processes(own), "named": lt.merge_across_processes(named)}

faults = {"options": Calibrator(bits=4 + rank), "type": [own, 3][rank], "form": [own, named][rank]}
for name, argument in faults.items():
    try:
        lt.merge_across_processes(argument)
    except (TypeError, ValueError) as error:
        results[name] = str(error)

group = dist.new_group([1])
if rank == 1:
    results["alone"] = lt.merge_across_processes(own, group)
with open(f"{folder}/{rank}.pickle", "wb") as file:
    pickle.dump(results | {"own": own}, file)
dist.barrier()
dist.destroy_process_group()
"""


def test_two_processes_end_with_the_counts_of_all_the_data(tmp_path):
    shards = [normal(50_000), 30 * normal(777, seed=1)]
    for rank, shard in enumerate(shards):
        np.save(tmp_path / f"{rank}.npy", shard)
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, rank, tmp_path]) for rank in "01"]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    whole = pickle.dumps(Calibrator().update(np.concatenate(shards)))
    for rank, shard in enumerate(shards):
        results = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        assert pickle.dumps(results["one"]) == pickle.dumps(results["named"]["both"]) == whole
        assert [results["named"][f"only {other}"].max for other in (0, 1)] == [0, 1]
        assert results["own"].count == shard.size
        assert "the options must be the same" in results["options"]
        assert "process 1 gave int" in results["type"]
        assert "some processes name their calibrators" in results["form"]
    assert results["alone"].count == 777


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        lt.merge_across_processes(Calibrator())
