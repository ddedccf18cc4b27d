"""Compares the ways to scale a language model's activations, for docs/guides/int8-models.md.

The text is what comes with Python: the language reference to calibrate, and docstrings of the
standard library to evaluate.
"""

import argparse
import importlib
import inspect
import math
import statistics
import time
import warnings
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import transformers

import lowcast
import lowcast.torch as lt

LENGTH = 256
METHODS = {"pertoken": "Per token", "minmax": "Min-max", "percentile": "Percentile", "ifmr": "IFMR"}
MODULES = (
    "argparse ast calendar codecs configparser contextlib csv dataclasses difflib doctest enum "
    "fractions ftplib functools gzip heapq imaplib ipaddress json logging mailbox pathlib pickle "
    "random sched shutil smtplib socket statistics subprocess tarfile tempfile textwrap threading "
    "timeit zipfile"
)


@dataclass
class Row:
    name: str
    model: torch.nn.Module
    calibration_bytes: int = 0
    perplexity: float = 0
    divergence: float = 0
    agreement: float = 0


def docstrings():
    for module in map(importlib.import_module, MODULES.split()):
        members = (x for _, x in inspect.getmembers(module) if inspect.getmodule(x) is module)
        yield from filter(None, map(inspect.getdoc, (module, *filter(callable, members))))


def windows(tokenizer, texts, count):
    """Inputs of LENGTH tokens, spread evenly over the texts."""
    tokens = tokenizer("\n\n".join(texts), return_tensors="pt", verbose=False).input_ids[0]
    if count * LENGTH > len(tokens):
        raise SystemExit(f"The text has only {len(tokens) // LENGTH} windows, not {count}.")
    starts = torch.linspace(0, len(tokens) - LENGTH, count).long()
    return [tokens[None, start : start + LENGTH] for start in starts]


def w8a8_layers(model):
    return {name: x for name, x in model.named_modules() if isinstance(x, lt.W8A8Linear)}


def calibrators_for(model, quantized, batches):
    """Those that quantize_model had, again. Their counts are the same for every method."""
    calibrators, hooks = [], []
    for name, layer in w8a8_layers(quantized).items():
        calibrators.append(lowcast.Calibrator())
        factors = 1 if layer.smooth_scales is None else layer.smooth_scales

        def count(_, inputs, calibrator=calibrators[-1], factors=factors):
            calibrator.update(inputs[0] * factors)

        hooks.append(model.get_submodule(name).register_forward_pre_hook(count))
    for batch in batches:
        model(**batch)
    for hook in hooks:
        hook.remove()
    return calibrators


def quantized_rows(model, batches, exclude):
    """Returns the rows, and the size of the activations that were calibrated on."""
    # A tied head stays in float, so calibration need not run it on every token.
    kept = 1 if model.config.tie_word_embeddings else LENGTH
    calibration = [{"input_ids": batch, "logits_to_keep": kept} for batch in batches]
    rows = [Row("float32", model)]
    for smooth in (False, True):
        counts = None
        for method, name in METHODS.items():
            is_static = method != "pertoken"
            quantized = lt.quantize_model(
                model,
                calibration if is_static or smooth else None,
                method=method,
                smooth=smooth if is_static else None,  # Calibration alone smooths these.
                exclude=exclude,
            )
            layers = w8a8_layers(quantized)
            # Smoothing keeps two rows of peaks, and a sample of 32 rows.
            size = sum(4 * 34 * layer.in_features for layer in layers.values()) if smooth else 0
            if is_static:
                counts = counts or calibrators_for(model, quantized, calibration)
                size += sum(calibrator.nbytes for calibrator in counts)
            rows.append(Row(name + (", smoothed" if smooth else ""), quantized, size))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch.ao.quantization is deprecated.
        same_layers = dict.fromkeys(layers, torch.ao.quantization.default_dynamic_qconfig)
        theirs = torch.ao.quantization.quantize_dynamic(model, same_layers)
    rows.append(Row("`quantize_dynamic`", theirs))
    return rows, sum(4 * calibrator.count for calibrator in counts)


def evaluate(rows, batches):
    """The first row is the float model, which the others may agree with."""
    figures = [[] for _ in rows]
    for batch in batches:
        exact = None
        for row, own in zip(rows, figures, strict=True):
            output = row.model(batch, labels=batch)
            logs = output.logits[0].log_softmax(-1)
            exact = logs if exact is None else exact
            divergence = (exact.exp() * (exact - logs)).sum(-1).mean()
            agreement = (logs.argmax(-1) == exact.argmax(-1)).float().mean()
            own.append(torch.stack([output.loss, divergence, agreement]))
    for row, own in zip(rows, figures, strict=True):
        loss, row.divergence, row.agreement = torch.stack(own).mean(0).tolist()
        row.perplexity = math.exp(loss)


def milliseconds(rows, tokens, turns):
    """Each model's median time to the next token's logits. They take turns."""
    samples = [[] for _ in rows]
    for _ in range(turns):
        for row, seconds in zip(rows, samples, strict=True):
            start = time.perf_counter()
            row.model(tokens, logits_to_keep=1)
            seconds.append(time.perf_counter() - start)
    return [1e3 * statistics.median(seconds) for seconds in samples]


def show_accuracy(rows, raw_bytes):
    print(
        "| Activations | Static layers | Perplexity | KL divergence | Same top token "
        "| Calibration, MB |\n| --- | ---: | ---: | ---: | ---: | ---: |"
    )
    for row in rows:
        static = sum(layer.input_scale is not None for layer in w8a8_layers(row.model).values())
        print(
            f"| {row.name} | {static} | {row.perplexity:,.2f} | {row.divergence:.3f} "
            f"| {row.agreement:.1%} | {row.calibration_bytes / 1e6:.1f} |"
        )
    print(f"\nThe calibration's activations would take {raw_bytes / 1e6:,.0f} MB as float32.\n")


def show_times(rows, tokens):
    long, short = milliseconds(rows, tokens, 5), milliseconds(rows, tokens[:, :1], 11)
    print(f"| Activations | {LENGTH} tokens, ms | 1 token, ms |\n| --- | ---: | ---: |")
    for row, many, one in zip(rows, long, short, strict=True):
        print(f"| {row.name} | {many:.0f} | {one:.1f} |")


def measure(arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    calibration = windows(tokenizer, dict.fromkeys(topics.values()), arguments.calibration_windows)
    evaluation = windows(tokenizer, dict.fromkeys(docstrings()), arguments.evaluation_windows)
    rows, raw_bytes = quantized_rows(model, calibration, arguments.exclude)
    evaluate(rows, evaluation)
    return rows, raw_bytes, evaluation[0]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration-windows", type=int, default=8, help=f"of {LENGTH} tokens")
    parser.add_argument("--evaluation-windows", type=int, default=12)
    parser.add_argument("--exclude", nargs="+", default=[], help="layers to leave in float")
    return parser.parse_args()


if __name__ == "__main__":
    with torch.no_grad():
        warnings.filterwarnings("ignore", ".*one static scale would ruin")  # The table counts them.
        rows, raw_bytes, tokens = measure(parse_arguments())
        show_accuracy(rows, raw_bytes)
        show_times(rows, tokens)
