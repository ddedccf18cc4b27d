"""Measures conversions on a Ray cluster of two nodes, which share two cores of this machine.

The figures go in docs/reference/cluster-speed.md. It needs Linux and 10 GB free under build/.
"""

import argparse
import filecmp
import json
import os
import shutil
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import huggingface_hub
import pytest

import checkpoint_data
import cluster_scaling
import processes
import report
import text_sets
from local_cluster import is_isolated, local_cluster, run_isolated
from local_hub import LocalHub
from quality_runs import GROUP_SIZE, TOKENS
from report import Row

PAGE = Path(__file__).parents[1] / "docs/reference/cluster-speed.md"
_NODES = 2
_TEST_TOKENS = 8192
_TURNS = 5
_ON_RAY = "--ray", "auto"
_JOIN = "import ray; ray.init('auto'); ray.get(ray.remote(lambda: 0).remote())"


def speed(work: Path) -> Iterator[Row]:
    checkpoint_data.llama(source := work / "llama", layers=8, vocabulary=512, layers_per_shard=1)
    yield "Conversion", "One process, s", "Two nodes, s", "Ratio", "Start-up on Ray, s"
    for scheme in ("w8a8", "w4a16", "nvfp4a16"):
        runs: dict[tuple[str, ...], list[tuple[float, float]]] = {(): [], _ON_RAY: []}
        for _ in range(_TURNS + 1):  # The first use of memory and disk is slower for anyone.
            for place, times in runs.items():
                output = work / f"output-{len(place)}"
                found, run = _quantize(source, output, "--scheme", scheme, *place)
                times.append((found["seconds"], run.seconds - found["seconds"]))
        assert _are_the_same(work / "output-0", work / "output-2")
        here, there = (statistics.median(x for x, _ in times[1:]) for times in runs.values())
        start = statistics.median(x for _, x in runs[_ON_RAY][1:])
        label = f"`{scheme}`, {found['source_bytes'] / 2**30:.1f} GiB in 8 shards"
        yield label, f"{here:.2f}", f"{there:.2f}", f"{there / here:.2f}", f"{start:.1f}"
    for folder in source, *work.glob("output-*"):
        shutil.rmtree(folder)


def with_data(work: Path) -> Iterator[Row]:
    places = {"One process": (), "Two nodes": _ON_RAY, "Two nodes, again": _ON_RAY}
    outputs = [work / f"fitted-{number}" for number in range(len(places))]
    reports = [
        _quantize(work / "model", output, *_fitting(work, TOKENS), *place)[0]
        for output, place in zip(outputs, places.values(), strict=True)
    ]
    assert _are_the_same(*outputs[1:])
    data = "--data", work / "test.jsonl", "--tokens", _TEST_TOKENS, "--length", text_sets.LENGTH
    run = processes.lowcast("eval", work / "model", *outputs[:2], *data, "--json", *_ON_RAY)
    here, there = json.loads(run.printed)["checkpoints"]
    yield "Run", "Time, s", "Ratio", "KL divergence", "Ratio", "Sent for each block, MB"
    for name, found, quality in zip(places, reports, (here, there, there), strict=True):
        sent = (found["cluster"] or {}).get("exchanged_bytes", 0) / found["fitting"]["blocks"]
        times = f"{found['seconds']:.0f}", f"{found['seconds'] / reports[0]['seconds']:.2f}"
        kl = f"{quality['kl']:.4f} ± {quality['kl_error']:.4f}", f"{quality['kl'] / here['kl']:.2f}"
        yield name, *times, *kl, f"{sent / 1e6:.0f}"


def driver(work: Path) -> Iterator[Row]:
    shards: list[checkpoint_data.Shapes] = [{} for _ in range(163)]
    names = [
        f"model.layers.{layer}.mlp.experts.{expert}.{kind}_proj.weight"
        for layer in range(59)
        for expert in range(256)
        for kind in ("gate", "up", "down")
    ]
    for number, name in enumerate(names):
        shards[number * len(shards) // len(names)][name] = (128, 128)
    checkpoint_data.write(source := work / "experts", shards, {"model_type": "deepseek_v3"})
    own = processes.python(_JOIN).peak_mib
    yield "Conversion", "The driver's peak, MiB", "Ray's own, MiB", "Beyond that, MiB"
    for scheme in ("w4a16", "nvfp4a16"):
        options = "--scheme", scheme, "--for", "vllm", *_ON_RAY
        found, run = _quantize(source, work / "output", *options)
        label = f"`{scheme}`, {len(found['layers']):,} layers in {len(shards)} shards"
        yield label, f"{run.peak_mib:.0f}", f"{own:.0f}", f"{run.peak_mib - own:.0f}"
    shutil.rmtree(source)


def disk(work: Path) -> Iterator[Row]:
    shards: list[checkpoint_data.Shapes] = [
        {f"model.layers.{n}.mlp.{x}_proj.weight": (4096, 4096) for x in ("gate", "up", "down")}
        for n in range(20)
    ]
    checkpoint_data.write(source := work / "twenty", shards, {"model_type": "llama"})
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    shutil.rmtree(source)
    shard, watched = max(map(len, files.values())), (work / "disk", Path.home() / "temporary")
    yield "Run", "Source, MB", "Output, MB", "Peak, MB", "Most beyond the output so far, in shards"
    with pytest.MonkeyPatch.context() as patch, LocalHub(work / "unused", patch) as hub:
        hub.commit("org/m", files)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HOME", str(work / "disk/cache"))
        for name, place in ("One process", ()), ("Two nodes", _ON_RAY):
            shutil.rmtree(work / "disk", ignore_errors=True)
            with _DiskWatch(watched) as watch:
                found, _ = _quantize("org/m", work / "disk/output", "--scheme", "w8a8", *place)
            sizes = found["source_bytes"], found["output_bytes"], watch.peak
            yield name, *(f"{x / 1e6:.0f}" for x in sizes), f"{watch.beyond / shard:.2f}"


class _DiskWatch(threading.Thread):
    """Looks at the folders every few milliseconds."""

    def __init__(self, folders: tuple[Path, ...]) -> None:
        super().__init__()
        self.peak = self.beyond = 0
        self._folders = folders
        self._is_over = threading.Event()

    def __enter__(self) -> "_DiskWatch":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self.join()

    def run(self) -> None:
        while not self._is_over.wait(0.003):
            with suppress(FileNotFoundError):
                paths = (path for folder in self._folders for path in folder.rglob("*"))
                sizes = {path: 512 * path.lstat().st_blocks for path in paths}
                self.peak = max(self.peak, sum(sizes.values()))
                others = (size for path, size in sizes.items() if path.parent.name != "output")
                self.beyond = max(self.beyond, sum(others))


def scaling(work: Path) -> Iterator[Row]:
    source = cluster_scaling.write_quarter_block(work / "quarter", work / "model")
    options = *_fitting(work, cluster_scaling.TOKENS), "--for", "lowcast"
    sent = _quantize(source, work / "output", *options, *_ON_RAY)[0]["cluster"]["exchanged_bytes"]
    shutil.rmtree(work / "output")
    times = cluster_scaling.time_parts(source, work / "output", *options)
    _publish("cluster-estimate", *cluster_scaling.estimate(times, sent))
    yield from cluster_scaling.measured(times, sent)


def _fitting(work: Path, tokens: int) -> tuple[object, ...]:
    data = "--data", work / "calibration.jsonl", "--tokens", tokens, "--length", text_sets.LENGTH
    return "--scheme", "w4a16", "--group-size", GROUP_SIZE, *data


def _quantize(source: object, output: Path, *options: object) -> tuple[Any, processes.Run]:
    shutil.rmtree(output, ignore_errors=True)
    os.sync()  # Or this run would pay for the deletion.
    run = processes.lowcast("quantize", source, output, *options, "--json")
    return json.loads(run.printed), run


def _are_the_same(one: Path, other: Path) -> bool:
    names = sorted(path.name for path in one.iterdir())
    return filecmp.cmpfiles(one, other, names, shallow=False)[0] == names


def _publish(name: str, header: Row, *rows: Row) -> None:
    libraries = ", ".join(f"{each} {version(each)}" for each in ("lowcast", "ray", "torch"))
    text = f"{report.processor()}, {libraries}.\n\n{report.table(header, rows)}"
    print(f"\n{text}", flush=True)
    report.put_on_page(name, text, PAGE)


CASES: dict[str, Callable[[Path], Iterator[Row]]] = {
    "speed": speed,
    "data": with_data,
    "driver": driver,
    "disk": disk,
    "scaling": scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not is_isolated():
        processes.BUILD.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="cluster-", dir=processes.BUILD) as work:
            # Now, while the hub can be reached.
            wanted = ["*.json", "*.txt", "model.safetensors"]
            model = Path(work, "model")
            huggingface_hub.snapshot_download(
                text_sets.MODEL, allow_patterns=wanted, local_dir=model
            )
            text_sets.write(str(model), Path(work))
            sys.exit(run_isolated([sys.executable, *sys.argv, "--work", work]).returncode)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:_NODES])
    os.environ["TMPDIR"] = str(Path.home() / "temporary")
    Path(os.environ["TMPDIR"]).mkdir()
    with local_cluster(_NODES, object_store_memory=1 << 30):
        processes.use_threads(_NODES)
        for name in arguments.only:
            _publish(f"cluster-{name}", *CASES[name](arguments.work))


if __name__ == "__main__":
    main()
