"""Tries a tiny model of each family in each loader, and holds lowcast's table to what happens."""

import argparse
import gc
import json
import os
import re
import resource
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DEACTIVATE_ASYNC_LOAD": "1", "LOGURU_LEVEL": "ERROR"}

import torch
import transformers

import lowcast
import servers
import tiny_models
from family_trial import ConversionError, try_family
from lowcast._files.atomic_write import atomic_write
from lowcast._models import trials
from lowcast.checkpoint._schemes import SCHEMES

ROOT = Path(__file__).parents[2]
TABLE = ROOT / "python/lowcast/_models" / trials.TABLE_FILE.name
PAGE = ROOT / "docs/guides/loaders.md"
LOADERS = ("transformers", *servers.NAMES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types (default: all that transformers has)")
    parser.add_argument("--update", action="store_true", help="write the findings into the table")
    parser.add_argument("--loaders", nargs="+", choices=LOADERS, default=LOADERS)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 4))
    parser.add_argument("--log", type=Path, default=ROOT / "build/loaders.log")
    arguments = parser.parse_args()

    table, failures = json.loads(TABLE.read_text()), []
    types = arguments.types or tiny_models.model_types()
    with (
        ProcessPoolExecutor(arguments.jobs, get_context("fork")) as pool,
        arguments.log.open("w", buffering=1) as log,
    ):
        results = pool.map(partial(_try, loaders=arguments.loaders), types)
        for model_type, (row, cases, versions, lines, fault) in zip(types, results, strict=True):
            log.writelines(f"{model_type}: {line}\n" for line in lines)
            known = table["families"].get(model_type)
            row = _merged(known, row, arguments.loaders)
            print(model_type, "differs" if row != known else "", fault or "", flush=True)
            if fault or (row != known and not arguments.update):
                failures.append(model_type)
            if arguments.update:
                _write(model_type, row, cases, versions)
    trials.table.cache_clear()
    print(summary := _summary())
    if arguments.update:
        page = PAGE.read_text()
        PAGE.write_text(re.sub("(?s)(?<=<!-- trials -->\n).*?(?=<!-- end -->)", summary, page))
    if failures:
        sys.exit(f"Not as the table says: {' '.join(failures)}. The causes are in {arguments.log}.")


def _try(model_type, loaders):
    """The family's row and cases, the loaders' versions and failures, and any fault of ours."""
    running = _start(tuple(loaders))
    versions = {name: server.version for name, server in running.items()}
    versions["transformers"] = transformers.__version__
    with tempfile.TemporaryDirectory() as folder:
        try:
            findings = try_family(
                model_type, Path(folder), running, in_transformers="transformers" in loaders
            )
        except ConversionError as error:
            return None, (), versions, [f"FAULT {error}"], str(error)
        except Exception as error:
            return None, (), versions, [f"left out: {type(error).__name__}: {error}"[:300]], None
    lines = [
        f"{column} | {case} | {verdict.outcome} | {verdict.detail}"
        for column, verdicts in findings.verdicts.items()
        for case, verdict in verdicts.items()
        if verdict.outcome != "right"
    ]
    return findings.row(), set().union(*findings.cases.values()), versions, lines, None


@cache
def _start(loaders):
    running = {name: servers.Server(name) for name in servers.NAMES if name in loaders}
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    # The models are too small to share among threads.
    torch.set_num_threads(1)
    lowcast.set_num_threads(1)
    gc.freeze()  # Or each collection would walk all of torch and transformers.
    gc.set_threshold(100_000)
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, resource.RLIM_INFINITY))
    return running


def _merged(known, row, loaders):
    """Keeps what is known of the loaders that did not run."""
    if row is None or known is None:
        return row
    kept = {k: v for k, v in known.get("outcomes", {}).items() if k.split(",")[0] not in loaders}
    row["outcomes"] = dict(sorted((kept | row.get("outcomes", {})).items()))
    if not set(servers.NAMES) <= set(loaders):
        row["architectures"] = sorted(
            {*known.get("architectures", ()), *row.get("architectures", ())}
        )
    return {key: value for key, value in row.items() if value}


def _write(model_type, row, cases, versions):
    """A line for each family, so that a change shows which ones it touches."""
    table = json.loads(TABLE.read_text())
    families = table["families"] | {model_type: row}
    lines = [
        f"{json.dumps(name)}: {json.dumps(dict(sorted(each.items())))}"
        for name, each in sorted(families.items())
        if each
    ]
    head = {"versions": table["versions"] | versions, "cases": sorted({*table["cases"], *cases})}
    text = json.dumps(head).removesuffix("}") + ', "families": {\n' + ",\n".join(lines) + "\n}}\n"
    with atomic_write(TABLE) as file:
        file.write(text.encode())


def _summary():
    """A table of the plan's answers for each loader."""
    types, table = tiny_models.model_types(), trials.table()
    lines = [
        f"The answers for {len(types)} model types in {len(SCHEMES)} schemes, with all layers and "
        "experts quantized:\n",
        "| Loader | yes | untried | no: an error | no: a wrong model |",
        "| --- | ---: | ---: | ---: | ---: |",
    ]
    for loader in LOADERS:
        columns = (loader, trials.UNPACKING) if loader == "transformers" else (loader,)
        counts = Counter(
            min(trial.outcome(column, [scheme]) for column in columns)
            for trial in (trials.trial_of(name) or trials.Trial() for name in types)
            for scheme in SCHEMES
        )
        cells = " | ".join(f"{counts[outcome]:,}" for outcome in trials.Outcome)
        lines.append(f"| {loader} {table['versions'][loader]} | {cells} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()
