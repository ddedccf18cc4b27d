"""Tries a tiny model of each family in each loader, and holds lowcast's table to what happens."""

import argparse
import json
import os
import re
import sys
import tempfile
import textwrap
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DEACTIVATE_ASYNC_LOAD": "1", "LOGURU_LEVEL": "ERROR"}

import transformers

import servers
import tiny_models
import trial_process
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
    parser.add_argument(
        "--new",
        nargs="?",
        const="",
        metavar="TEXT",
        help="only the cases that not all families have had, or those of them that hold this text",
    )
    parser.add_argument("--loaders", nargs="+", choices=LOADERS, default=LOADERS)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 4))
    parser.add_argument("--log", type=Path, default=ROOT / "build/loaders.log")
    arguments = parser.parse_args()

    table, failures = json.loads(TABLE.read_text()), []
    types = arguments.types or tiny_models.model_types()
    is_whole = not arguments.types and arguments.new is None and arguments.loaders == LOADERS
    renews_all, all_cases = is_whole and arguments.update, set()
    attempt = partial(_try, loaders=arguments.loaders, new=arguments.new, renews_all=renews_all)
    with (
        ProcessPoolExecutor(arguments.jobs, get_context("fork")) as pool,
        arguments.log.open("w", buffering=1) as log,
    ):
        results = pool.map(attempt, types)
        for model_type, (row, cases, versions, lines, fault) in zip(types, results, strict=True):
            log.writelines(f"{model_type}: {line}\n" for line in lines)
            known = table["families"].get(model_type)
            if arguments.new is None:
                row = _merged(known, row, arguments.loaders)
            else:
                row = _with_new_cases(known, row, cases)
            if not arguments.update:
                row = _without_news(known, row)
            print(model_type, "differs" if row != known else "", fault or "", flush=True)
            if fault or (row != known and not arguments.update):
                failures.append(model_type)
            if arguments.update:
                all_cases |= set(cases)
                _write({model_type: row}, versions)
    if renews_all:
        _write({}, {}, all_cases)
    trials.table.cache_clear()
    print(summary := _summary())
    if arguments.update:
        page = PAGE.read_text()
        PAGE.write_text(re.sub("(?s)(?<=<!-- trials -->\n).*?(?=<!-- end -->)", summary, page))
    if failures:
        sys.exit(f"Not as the table says: {' '.join(failures)}. The causes are in {arguments.log}.")


def _try(model_type, loaders, new, renews_all):
    """The family's row and cases, the loaders' versions and failures, and any fault of ours."""
    running = _start(tuple(loaders))
    versions = {name: server.version for name, server in running.items()}
    versions["transformers"] = transformers.__version__
    with tempfile.TemporaryDirectory() as folder:
        try:
            findings = try_family(
                model_type,
                Path(folder),
                running,
                in_transformers="transformers" in loaders,
                wanted=lambda case: new is None or (new in case and not trials.ran_on_all(case)),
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
    row = findings.row(lambda case: renews_all or trials.ran_on_all(case))
    return row, set().union(*findings.cases.values()), versions, lines, None


@cache
def _start(loaders):
    running = {name: servers.Server(name) for name in servers.NAMES if name in loaders}
    trial_process.prepare()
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


def _with_new_cases(known, row, cases):
    """Keeps all else that is known."""
    if row is None or known is None:
        return known
    outcomes = {column: dict(found) for column, found in known.get("outcomes", {}).items()}
    for column, found in row.get("outcomes", {}).items():
        kept = outcomes.get(column, {trials.OTHER_CASES: "untried"})
        kept = {k: v for k, v in kept.items() if k not in cases or trials.ran_on_all(k)}
        news = {case: found[case] for case in found.keys() & cases if not trials.ran_on_all(case)}
        outcomes[column] = dict(sorted((kept | news).items()))
    return known | {"outcomes": dict(sorted(outcomes.items()))} if outcomes else known


def _without_news(known, row):
    """The table is not at fault for calling a case untried that not all families have had."""
    if row is None or known is None or "outcomes" not in row:
        return row

    def is_claimed(column, case):
        in_table = case in known.get("outcomes", {}).get(column, ())
        return in_table or case == trials.OTHER_CASES or trials.ran_on_all(case)

    outcomes = {
        column: {case: outcome for case, outcome in found.items() if is_claimed(column, case)}
        for column, found in row["outcomes"].items()
    }
    return row | {"outcomes": outcomes}


def _write(rows, versions, cases=()):
    """A line for each family, so that a change shows which ones it touches."""
    table = json.loads(TABLE.read_text())
    families = table["families"] | rows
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
    schemes = list(filter(trials.ran_on_all, SCHEMES))
    lines = [
        f"The answers for {len(types)} model types in the {len(schemes)} schemes that all have "
        "been tried in, with all layers and\nexperts quantized:\n",
        "| Loader | yes | untried | no: an error | no: a wrong model |",
        "| --- | ---: | ---: | ---: | ---: |",
    ]
    for loader in LOADERS:
        columns = (loader, trials.UNPACKING) if loader == "transformers" else (loader,)
        counts = Counter(
            min(trial.outcome(column, [scheme]) for column in columns)
            for trial in (trials.trial_of(name) or trials.Trial() for name in types)
            for scheme in schemes
        )
        cells = " | ".join(f"{counts[outcome]:,}" for outcome in trials.Outcome)
        lines.append(f"| {loader} {table['versions'][loader]} | {cells} |")
    if newer := [scheme for scheme in SCHEMES if scheme not in schemes]:
        tried = [name for name, row in table["families"].items() if f'"{newer[0]}' in row]
        lines.append(
            "\n" + textwrap.fill(f"The other schemes were tried on: {', '.join(tried)}.", 100)
        )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()
