"""What `lowcast eval` reports, worked out on whole models in transformers and in float64."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from text_models import WORDS, random_batches

(_WORDS,) = random_batches((6, 47))
TOKENS = torch.nn.functional.pad(torch.tensor(_WORDS).long(), (1, 0), value=WORDS.index("<s>"))


def write_records(path):
    """A record for each row of `TOKENS`."""
    texts = (" ".join(WORDS[token] for token in row) for row in _WORDS)
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return path


def load(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return getattr(tf, name).from_pretrained(folder, **options)


class InFloat32(torch.overrides.TorchFunctionMode):
    """MX weights are always unpacked to bfloat16, which holds them exactly."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            args = (args[0], args[1].float(), *args[2:])
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def outputs(model, **options):
    labels = {"labels": TOKENS} if model.config.is_encoder_decoder else {}
    with InFloat32():
        return model(TOKENS, **labels, **options)


def measures(source, other):
    """From the outputs of two language models."""
    log_p, log_q = (each.logits.double().log_softmax(-1) for each in (source, other))
    kl = torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
    return {
        "kl": kl.mean().item(),
        "kl_error": (kl.mean(1).std() / len(kl) ** 0.5).item(),
        "kl_p99": kl.quantile(0.99).item(),
        "top1": (log_p.argmax(-1) == log_q.argmax(-1)).double().mean().item(),
        "perplexity": _perplexity(other),
        "source_perplexity": _perplexity(source),
    }


def assert_agrees(model, expected):
    # With random weights, any perplexity is near the size of the vocabulary.
    tolerances = {"perplexity": 1e-3, "source_perplexity": 1e-4}
    if model.rounded_inputs:
        # A last bit may change an input's code, and these rest on a few tokens or windows.
        tolerances |= {"kl_error": 0.25, "kl_p99": 0.1, "top1": 0.02}
    for name, value in expected.items():
        found = getattr(model.quality, name)
        assert found == pytest.approx(value, rel=tolerances.get(name, 0.01)), (name, found, value)


def edit_settings(folder, edit, file="config.json"):
    """`edit` changes the quantization's settings in place."""
    document = json.loads((folder / file).read_text())
    edit(document.get("quantization_config", document))
    (folder / file).write_text(json.dumps(document))


def edit_tensors(folder, edit):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


def _perplexity(output):
    if output.loss is not None:
        return output.loss.exp().item()
    logits = output.logits[:, :-1].double().flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, TOKENS[:, 1:].flatten()).exp().item()
