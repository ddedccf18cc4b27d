"""Measures quantized models by `lowcast eval`, beside llm-compressor's.

The tables are printed, and go in the manual's pages if those have a place for the model.
"""

import argparse
import json
import platform
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import processes
import report
import text_sets
from lowcast.checkpoint._schemes import SCHEMES
from quality_runs import Made, Work
from report import Row
from timing import THREADS

_DOCS = Path(__file__).parents[1] / "docs"
PAGE = _DOCS / "reference/quality.md"
_GUIDE = _DOCS / "guides/choose-a-scheme.md"
_SCHEME = "w4a16"
# These are fitted on all the tokens, and the others only if they need data, and on few.
_FULLY_FITTED = ("w8a8", "w8a8-static", "fp8", "fp8-block", _SCHEME, "mxfp8", "mxfp4")
_FEW_TOKENS = 2048
# Its weights add little to the error of its cache.
_CACHED = "w8a16 --kv-cache fp8"
_MEASURES = "KL divergence", "99th percentile", "Same top token", "Perplexity"


def beside_peer(work: Work, arguments: argparse.Namespace) -> Iterator[Row]:
    ours, theirs = work.with_data(_SCHEME), work.peer(_SCHEME)
    mine, peers = _evaluate(work, [ours, theirs], arguments.test_tokens)["checkpoints"]
    yield "Tool", "KL divergence", "Same top token", "Time, s", "Peak, MiB", "Threads"
    yield "lowcast", *_quality_and_cost(mine, ours, ours.seconds)
    yield "llm-compressor", *_quality_and_cost(peers, theirs, theirs.seconds)
    ratios = (
        mine["kl"] / peers["kl"],
        ours.seconds / theirs.seconds,
        ours.peak_mib / theirs.peak_mib,
    )
    kl, seconds, peak = (f"{ratio:.2f}" for ratio in ratios)
    yield "lowcast's over llm-compressor's", kl, "", seconds, peak, ""


def every_scheme(work: Work, arguments: argparse.Namespace) -> Iterator[Row]:
    fitting = [scheme for scheme in _FULLY_FITTED if work.fits(scheme)]
    made = {}
    for scheme in fitting:
        made[f"`{scheme}`", "Nearest"] = work.nearest(scheme)
        if scheme == _SCHEME:
            made[f"`{scheme}`", "llm-compressor"] = work.peer(_SCHEME)
        made[f"`{scheme}`", "`--data`"] = work.with_data(scheme)
    yield from _qualities(work, made, arguments, "`--scheme`")
    for scheme in _FULLY_FITTED:
        if scheme not in fitting:
            yield f"`{scheme}`", "No layer fits", "", *[""] * len(_MEASURES)


def more_schemes(work: Work, arguments: argparse.Namespace) -> Iterator[Row]:
    others = [scheme for scheme in SCHEMES if scheme not in _FULLY_FITTED]
    needing = [scheme for scheme in others if SCHEMES[scheme].needs_data]
    plain = [f"{_SCHEME} --asymmetric", *(scheme for scheme in others if scheme not in needing)]
    made = {(f"`{options}`", "Nearest"): work.nearest(options) for options in plain}
    for options in (_SCHEME, *needing, _CACHED):
        made[f"`{options}`", "`--data`"] = work.with_data(options, _FEW_TOKENS)
    yield from _qualities(work, made, arguments, "`--scheme`")


def nvfp4(work: Work, arguments: argparse.Namespace) -> Iterator[Row]:
    made = {
        ("llm-compressor", "Nearest"): work.peer("nvfp4a16", tokens=0),
        ("lowcast", "Nearest"): work.nearest("nvfp4a16"),
        ("llm-compressor", "GPTQ"): work.peer("nvfp4a16"),
        ("lowcast", "`--data`"): work.with_data("nvfp4a16"),
    }
    yield from _qualities(work, made, arguments, "Tool")


def size(work: Work, arguments: argparse.Namespace) -> Iterator[Row]:
    chosen, first = work.halfway(_SCHEME, _FEW_TOKENS)
    made = {("The first", "`--data`"): first, ("By `--size`", "`--data`"): chosen}
    yield from _qualities(work, made, arguments, "Layers in 8 bits")


def _qualities(
    work: Work, made: Mapping[tuple[str, str], Made], arguments: argparse.Namespace, title: str
) -> Iterator[Row]:
    found = _evaluate(work, list(made.values()), arguments.test_tokens)
    yield title, "Weights", "Size, MB", *_MEASURES
    perplexity = f"{found['source_perplexity']:.2f}"
    yield "None", "Float", _megabytes(found["source"]), "0", "0", "100%", perplexity
    for names, each in zip(made, found["checkpoints"], strict=True):
        figures = f"{each['kl_p99']:#.3g}", f"{each['top1']:.1%}", f"{each['perplexity']:.2f}"
        yield *names, _megabytes(each), _kl(each), *figures


def curve(work: Work, arguments: argparse.Namespace) -> Iterator[Row]:
    made = [work.with_data(_SCHEME, tokens) for tokens in arguments.tokens]
    found = _evaluate(work, made, arguments.test_tokens)["checkpoints"]
    yield "`--tokens`", "KL divergence", "Same top token", "CPU time, s", "Peak, MiB", "Threads"
    for tokens, each, run in zip(arguments.tokens, found, made, strict=True):
        yield f"{tokens:,}", *_quality_and_cost(each, run, run.cpu_seconds)


def _evaluate(work: Work, made: Sequence[Made], tokens: int) -> Any:
    data = "--data", work.test_text, "--tokens", tokens, "--length", text_sets.LENGTH
    run = processes.lowcast("eval", work.model, *(each.folder for each in made), *data, "--json")
    return json.loads(run.printed)


def _quality_and_cost(found: dict[str, Any], made: Made, seconds: float) -> Row:
    cost = f"{seconds:.0f}", f"{made.peak_mib:.0f}", str(made.threads)
    return _kl(found), f"{found['top1']:.1%}", *cost


def _kl(found: dict[str, Any]) -> str:
    digits = 5 if found["kl"] < 0.01 else 4
    return f"{found['kl']:.{digits}f} ± {found['kl_error']:.{digits}f}"


def _megabytes(found: dict[str, Any]) -> str:
    return f"{found['bytes'] / 1e6:.0f}"


CASES: dict[str, Callable[[Work, argparse.Namespace], Iterator[Row]]] = {
    "peer": beside_peer,
    "schemes": every_scheme,
    "more": more_schemes,
    "nvfp4": nvfp4,
    "size": size,
    "curve": curve,
}


def _caption(arguments: argparse.Namespace) -> str:
    return (
        f"`{arguments.model}`, measured on {arguments.test_tokens:,} tokens. "
        f"{report.processor()}, lowcast {version('lowcast')}, torch {version('torch')}, "
        f"llm-compressor {processes.PEER_VERSION}, Python {platform.python_version()}."
    )


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--model", default=text_sets.MODEL)
    parser.add_argument("--work", type=Path, help="keeps the checkpoints, and reuses those in it")
    parser.add_argument("--threads", type=int, default=THREADS)
    counts = [2048, 8192, 32_768, 131_072]
    parser.add_argument("--tokens", nargs="+", type=int, default=counts, help="the curve's points")
    parser.add_argument("--test-tokens", type=int, default=text_sets.TOKENS["test"])
    arguments = parser.parse_args()
    for name, asked in (("calibration", max(arguments.tokens)), ("test", arguments.test_tokens)):
        if asked > text_sets.TOKENS[name]:
            parser.error(f"the {name} text has {text_sets.TOKENS[name]:,} tokens, not {asked:,}")
    return arguments


def main() -> None:
    arguments = _arguments()
    processes.BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="quality-", dir=processes.BUILD) as folder:
        work = Work(arguments.model, arguments.work or Path(folder), arguments.threads)
        for name in arguments.only:
            header, *rows = CASES[name](work, arguments)
            text = f"{_caption(arguments)}\n\n{report.table(header, rows)}"
            print(f"\n{text}", flush=True)
            for page in (PAGE, _GUIDE):
                if f"<!-- {name} {arguments.model} -->" in page.read_text():
                    report.put_on_page(f"{name} {arguments.model}", text, page)


if __name__ == "__main__":
    main()
