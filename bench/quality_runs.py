"""The checkpoints that the quality benchmark compares, each made once in a work folder."""

import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import processes
import text_sets
from lowcast import checkpoint
from lowcast.checkpoint._schemes import SCHEMES
from processes import Run

TOKENS = 12_288
GROUP_SIZE = 64


@dataclass(frozen=True)
class Made:
    folder: Path
    seconds: float
    peak_mib: float
    threads: int
    cpu_seconds: float


class Work:
    """Each checkpoint has a folder, whose took.json says that it is finished and what it took."""

    def __init__(self, model: str, folder: Path, threads: int) -> None:
        self.model = model
        self._folder = folder / model.strip("/").replace("/", "--")
        self._threads = threads
        self._calibration = self._folder / "calibration.jsonl"
        self.test_text = self._folder / "test.jsonl"
        if not self.test_text.exists():
            text_sets.write(model, self._folder)
        processes.use_threads(threads)

    def fits(self, scheme: str) -> bool:
        """Whether the scheme can store any of the model's layers."""
        plan = checkpoint.quantize(self.model, self._folder / "plan", "w8a8", dry_run=True)
        return any(not SCHEMES[scheme].misfit(layer.shape) for layer in plan.layers)

    def with_data(self, scheme: str, tokens: int = TOKENS) -> Made:
        return self._once(
            f"{scheme}-{tokens}", lambda output: self._quantize(output, scheme, *self._data(tokens))
        )

    def nearest(self, scheme: str) -> Made:
        """Weights rounded without data. Static activations still need it for their scales."""

        def make(output: Path) -> Run:
            if SCHEMES[scheme].activations != "static":
                return self._quantize(output, scheme)
            scales = self._folder / "scales.json"
            scales.unlink(missing_ok=True)
            processes.lowcast("calibrate", self.model, *self._data(TOKENS), "--output", scales)
            return self._quantize(output, scheme, "--calibration", scales)

        return self._once(f"{scheme}-nearest", make)

    def peer(self) -> Made:
        script = Path(__file__).with_name("peer_gptq.py").read_text()
        data = ("--data", self._calibration, "--windows", TOKENS // text_sets.LENGTH)
        return self._once(
            "llm-compressor",
            lambda output: processes.peer(
                script, self.model, output, *data, "--group-size", GROUP_SIZE
            ),
        )

    def _data(self, tokens: int) -> tuple[object, ...]:
        return "--data", self._calibration, "--tokens", tokens, "--length", text_sets.LENGTH

    def _quantize(self, output: Path, scheme: str, *options: object) -> Run:
        group = ("--group-size", GROUP_SIZE) if SCHEMES[scheme].group_sizes else ()
        return processes.lowcast(
            "quantize", self.model, output, "--scheme", scheme, *group, *options
        )

    def _once(self, name: str, make: Callable[[Path], Run]) -> Made:
        place = self._folder / name
        output, record = place / "checkpoint", place / "took.json"
        if not record.exists():
            print(f"Making {output}", file=sys.stderr, flush=True)
            # With whatever a killed run left beside it: a resumed run's time would be too short.
            shutil.rmtree(place, ignore_errors=True)
            place.mkdir()
            run = make(output)
            (place / "printed.txt").write_text(run.printed)
            took = {"seconds": run.seconds, "peak_mib": run.peak_mib, "threads": self._threads}
            record.write_text(json.dumps(took | {"cpu_seconds": run.cpu_seconds}))
        return Made(output, **json.loads(record.read_text()))
