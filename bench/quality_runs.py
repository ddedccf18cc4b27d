"""The checkpoints that the quality benchmark compares, each made once in a work folder."""

import itertools
import json
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import processes
import text_sets
from lowcast import checkpoint
from lowcast._models.roles import fusion_key, natural_order
from lowcast.checkpoint._schemes import SCHEMES
from processes import Run

TOKENS = 12_288
GROUP_SIZE = 64
# The schemes that llm-compressor makes too.
PEER_GROUP_SIZES = {"w4a16": GROUP_SIZE, "nvfp4a16": 16}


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
        return any(not SCHEMES[scheme].misfit(layer.shape) for layer in self._plan("w8a8").layers)

    def with_data(self, options: str, tokens: int = TOKENS) -> Made:
        """`options` are a scheme's name, and then any flags."""
        return self._once(
            f"{options}-{tokens}",
            lambda output: self._quantize(output, options, *self._data(tokens)),
        )

    def nearest(self, options: str) -> Made:
        """Weights rounded without data. Static activations still need it for their scales."""

        def make(output: Path) -> Run:
            if SCHEMES[options.split()[0]].activations != "static":
                return self._quantize(output, options)
            scales = self._folder / "scales.json"
            scales.unlink(missing_ok=True)
            processes.lowcast("calibrate", self.model, *self._data(TOKENS), "--output", scales)
            return self._quantize(output, options, "--calibration", scales)

        return self._once(f"{options}-nearest", make)

    def peer(self, scheme: str, tokens: int = TOKENS) -> Made:
        """With no tokens, it rounds plainly."""
        script = Path(__file__).with_name("peer_gptq.py").read_text()
        data = "--data", self._calibration, "--windows", tokens // text_sets.LENGTH
        recipe = "--preset", scheme.upper(), "--group-size", PEER_GROUP_SIZES[scheme]
        return self._once(
            f"{scheme}-llm-compressor-{tokens}",
            lambda output: processes.peer(script, self.model, output, *data, *recipe),
        )

    def halfway(self, scheme: str, tokens: int) -> tuple[Made, Made]:
        """Between a scheme and its 8-bit kin: by `--size`, and with the first layers in 8 bits."""
        wide = SCHEMES[scheme].in_eight_bits().name
        size = (self._plan(scheme).output_bytes + self._plan(wide).output_bytes) // 2
        rules: list[str] = []
        names = (layer.name for layer in self._plan(scheme).layers)
        for _, fused in itertools.groupby(sorted(names, key=_by_fused_set), fusion_key):
            more = [*rules, *(f"{name}={wide}" for name in fused)]
            if self._plan(scheme, more).output_bytes > size:
                break
            rules = more

        def made(name: str, *options: str) -> Made:
            arguments = "--scheme", scheme, *options, *self._data(tokens)
            return self._once(
                f"{scheme}-{name}-{tokens}",
                lambda output: processes.lowcast("quantize", self.model, output, *arguments),
            )

        return made("size", f"--size={size}B"), made("first", *(f"--layers={x}" for x in rules))

    def _plan(self, scheme: str, layers: Sequence[str] = ()) -> checkpoint.Report:
        place = self._folder / "plan"
        return checkpoint.quantize(self.model, place, scheme, layers=layers, dry_run=True)

    def _data(self, tokens: int) -> tuple[object, ...]:
        return "--data", self._calibration, "--tokens", tokens, "--length", text_sets.LENGTH

    def _quantize(self, output: Path, options: str, *more: object) -> Run:
        scheme, *flags = options.split()
        if SCHEMES[scheme].group_size:
            flags.append(f"--group-size={GROUP_SIZE}")
        return processes.lowcast("quantize", self.model, output, "--scheme", scheme, *flags, *more)

    def _once(self, name: str, make: Callable[[Path], Run]) -> Made:
        place = self._folder / name.replace(" ", "")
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


def _by_fused_set(module: str) -> str:
    return natural_order(fusion_key(module))
