"""Tries a tiny model of each family in `lowcast.torch.from_pretrained`, and checks the table.

Its products and its readers are the same for every family, so one scheme tells for all of them.
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import lowcast.torch
import tiny_models
import transformers_judge
import trial_process
from lowcast._files.atomic_write import atomic_write
from lowcast._models import own_trials, trials
from lowcast.checkpoint import dequantize, quantize
from lowcast.torch._packed.matrix import PackedMatrix
from transformers_judge import Verdict
from variants import save_as_published

TABLE = Path(__file__).parents[2] / "python/lowcast/_models" / own_trials.TABLE_FILE.name
# Of the outputs, in dB. Both models work in float32, on the same values.
_NEAR = 60
# They go on from their highest scores, which the last bits decide in a random model.
_CHAOTIC = ("pp_doclayout_v4", "rt_detr")


def try_family(model_type, folder):
    if model_type in _CHAOTIC:
        return Verdict("untried", "its outputs cannot be compared")
    try:
        original, inputs = tiny_models.build(model_type)
        save_as_published(original, folder / "source")
        report = _convert(folder)
        inputs = inputs and {
            k: x.float() if x.is_floating_point() else x for k, x in inputs.items()
        }
        expected = transformers_judge.reference(type(original), folder / "float", inputs)
    except Exception as error:
        return Verdict("untried", _described(error))
    try:
        model = lowcast.torch.from_pretrained(folder / "out", activations="float")
        if inputs is None:
            return Verdict("untried", "no input was found for it")
        outputs = tiny_models.outputs(model, inputs)
        generates = partial(transformers_judge.generates, inputs=inputs)
        if model.can_generate() and not generates(model) and generates(expected.model):
            tiny_models.generated(model, inputs)  # For its error.
    except Exception as error:
        return Verdict("raises", _described(error))
    if not (found := transformers_judge.sqnr_db(expected.outputs, outputs)) > _NEAR:
        return Verdict("wrong", f"its outputs have an SQNR of {found:.0f} dB")
    matrices = (each for each in model.modules() if isinstance(each, PackedMatrix))
    packed, planned = (
        sum(n * k for n, k in (x.shape for x in xs)) for xs in (matrices, report.layers)
    )
    return Verdict("right", "" if packed >= planned else f"{packed / planned:.0%} stay packed")


def _convert(folder):
    source, out = folder / "source", folder / "out"
    try:
        report = quantize(source, out, "w4a16", loader="lowcast")
    except ValueError as error:
        ignore = ["experts"] * ("--ignore experts" in str(error))
        report = quantize(source, out, "w8a8", ignore=ignore, loader="lowcast")
    dequantize(out, folder / "float", dtype="float32")
    return report


def _described(error):
    return f"{type(error).__name__}: {error}".partition("\n")[0][:300]


def _write(outcomes):
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(outcomes.items()))
    with atomic_write(TABLE) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types (default: all that can be built)")
    parser.add_argument("--update", action="store_true", help="write the findings into the table")
    arguments = parser.parse_args()
    trial_process.prepare()

    known, failures = json.loads(TABLE.read_text()), []
    for model_type in arguments.types or trials.table()["families"]:
        with tempfile.TemporaryDirectory() as folder:
            outcome, detail = try_family(model_type, Path(folder))
        print(model_type, outcome, detail, flush=True)
        if arguments.update:
            known[model_type] = outcome
            _write({name: each for name, each in known.items() if each != "untried"})
        elif outcome != known.get(model_type, "untried"):
            failures.append(model_type)
    if failures:
        sys.exit(f"Not as the table says: {' '.join(failures)}.")


if __name__ == "__main__":
    main()
