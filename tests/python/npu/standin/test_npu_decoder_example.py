"""examples/ascend/decoder runs what the converter writes, and agrees with `from_pretrained`."""

import contextlib
import functools
import importlib
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoint_files import read_json, write_calibration
from lowcast.checkpoint import quantize
from lowcast.torch import from_pretrained
from text_models import WORDS, random_batches, save_model

EXAMPLE = Path(__file__).parents[4] / "examples/ascend/decoder"
TOKENS = random_batches(24)[0].tolist()
# One block, so that a token that goes to another expert changes no other token. At this size of
# weights, the attention and the MLP both count. A dense MLP has an odd number of MX blocks.
SIZES = {"num_hidden_layers": 1, "head_dim": 32, "initializer_range": 0.12}
MODELS = {
    "llama": SIZES | {"attention_bias": True, "mlp_bias": True, "intermediate_size": 160},
    "qwen3": SIZES,
    "qwen3_moe": SIZES | {"norm_topk_prob": True},
}
MIXED = ["o_proj=w8a16", "down_proj=w4a8", "gate_proj=mxfp8", "up_proj=mxfp8"]
# A family, a scheme, more options, and the types that its layers then have.
CASES = {
    "w8a8": ("llama", "w8a8", {}, "W8A8_DYNAMIC"),
    "w8a8-static": ("llama", "w8a8-static", {}, "W8A8"),
    "w8a8-static in float16": ("llama", "w8a8-static", {"dtype": torch.float16}, "W8A8"),
    "w8a16": ("llama", "w8a16", {}, "W8A16"),
    "w4a8": ("llama", "w4a8", {}, "W4A8_DYNAMIC"),
    "mxfp8": ("llama", "mxfp8", {}, "W8A8_MXFP8"),
    "mxfp4": ("llama", "mxfp4", {}, "W4A4_MXFP4"),
    "mixed": ("llama", "w8a8", {"layers": MIXED}, "W8A8_DYNAMIC W8A16 W4A8_DYNAMIC W8A8_MXFP8"),
    "qwen3": ("qwen3", "w8a8", {}, "W8A8_DYNAMIC"),
    "w8a8, experts": ("qwen3_moe", "w8a8", {}, "W8A8_DYNAMIC"),
    "static, experts, from float16": (
        "qwen3_moe",
        "w8a8-static",
        {"dtype": torch.float16},
        "W8A8 W8A8_DYNAMIC",
    ),
    "float experts": ("qwen3_moe", "w8a8", {"ignore": "experts"}, "W8A8_DYNAMIC"),
    "w8a8-static, experts": ("qwen3_moe", "w8a8-static", {}, "W8A8 W8A8_DYNAMIC"),
    "w8a16, experts": ("qwen3_moe", "w8a16", {}, "W8A16 W8A8_DYNAMIC"),
    "w4a8, experts": ("qwen3_moe", "w4a8", {}, "W4A8_DYNAMIC W8A8_DYNAMIC"),
    "mxfp8, experts": ("qwen3_moe", "mxfp8", {}, "W8A8_MXFP8"),
    "mxfp4, experts": ("qwen3_moe", "mxfp4", {}, "W4A4_MXFP4"),
}
# The ranges of the static layers' inputs. They are lopsided, so that offsets count.
RANGES = dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], (-4, 5))
RANGES |= {"o_proj": (-3, 2), "down_proj": (-4, 7)}


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        return importlib.import_module("generate")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """From a case's name to its checkpoint, and `from_pretrained`'s model of it in float32."""

    @functools.cache
    def convert(case):
        family, scheme, options, labels = CASES[case]
        folder, options = tmp_path_factory.mktemp("decoder"), dict(options)
        dtype = options.pop("dtype", torch.bfloat16)
        model = save_model(family, folder / "source", dtype, **MODELS[family])
        if scheme == "w8a8-static":
            ends = {name: name.rpartition(".")[2] for name, _ in model.named_modules()}
            ranges = {name: RANGES[end] for name, end in ends.items() if end in RANGES}
            options["calibration"] = write_calibration(folder / "scales.json", ranges)
        quantize(folder / "source", folder / "out", scheme, format="ascend", **options)
        description = read_json(folder / "out", "quant_model_description.json")
        found = {label for name, label in description.items() if name.endswith(".weight")}
        assert found == {"FLOAT", *labels.split()}
        reference = from_pretrained(folder / "out", dtype=torch.float32, activations="checkpoint")
        return folder / "out", reference

    return convert


def error_of(logits, expected):
    """That of the median token: a near tie can send a token to another expert."""
    errors = (logits.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.median().item()


def logits_of(reference):
    with torch.no_grad():
        return reference(torch.tensor([TOKENS])).logits[0]


@pytest.fixture
def errors_in_step(example, monkeypatch):
    """Compares each layer's input, and the logits, while the reference goes on from the example's.

    Left alone, the two would give a quantizer values that differ in bfloat16's last bit. Some would
    then get a neighbouring code, and that noise would hide a fault of several percent.
    """
    inputs, load_linear = {}, importlib.import_module("linears").load_linear

    def load_watched(checkpoint, modules):
        layer = load_linear(checkpoint, modules)

        def watched(x):
            # The router has the input of the whole mixture.
            inputs.update({name.removesuffix(".gate"): x.float().cpu() for name in modules})
            return layer(x)

        return watched

    for file in ("decoder", "experts"):
        monkeypatch.setattr(f"{file}.load_linear", load_watched)

    def compare(folder, reference):
        logits, errors = example.Decoder(folder, len(TOKENS))(TOKENS), {}

        def follow(name, _module, arguments):
            errors[name] = error_of(inputs[name], arguments[0][0])
            return inputs[name][None]

        with contextlib.ExitStack() as hooks:
            for name in inputs:
                hook = functools.partial(follow, name)
                hooks.enter_context(reference.get_submodule(name).register_forward_pre_hook(hook))
            errors["logits"] = error_of(logits, logits_of(reference))
        assert errors.keys() == {*inputs, "logits"}
        return errors

    return compare


def bound(case):
    """A static layer multiplies by its scale's inverse in 16 bits, which moves some codes."""
    return 0.02 if "static" in case else 0.01


@pytest.mark.parametrize("case", CASES)
def test_each_step_agrees_with_from_pretrained(errors_in_step, converted, case):
    errors = errors_in_step(*converted(case))
    assert max(errors.values()) < bound(case), errors


@pytest.mark.parametrize(
    ("case", "noise"), [("w8a16", 0.02), ("w8a8", 0.05), ("w4a8, experts", 0.05), ("mxfp8", 0.13)]
)
def test_left_alone_the_logits_differ_by_that_noise(example, converted, case, noise):
    folder, reference = converted(case)
    assert error_of(example.Decoder(folder, len(TOKENS))(TOKENS), logits_of(reference)) < noise


def swapped_nibbles(codes):
    raw = codes.view(torch.uint8)
    return (raw << 4 | raw >> 4).view(codes.dtype)


@pytest.mark.parametrize(
    ("case", "part", "spoil"),
    [
        ("w8a8", "weight_scale", lambda scale: scale.roll(1, 0)),
        ("w8a8-static", "deq_scale", lambda scale: scale * 1.1),
        ("w8a8-static", "quant_bias", torch.zeros_like),
        ("w8a16", "weight_scale", lambda scale: scale * 1.05),
        *(
            (scheme + kind, part, spoil)
            for kind in ("", ", experts")
            for scheme, part, spoil in [
                ("w4a8", "weight", swapped_nibbles),
                ("w4a8", "scale_bias", torch.zeros_like),
                ("mxfp8", "weight_scale", lambda scale: scale + 1),
                ("mxfp4", "weight_scale", lambda scale: scale + 1),
                ("mxfp4", "weight", swapped_nibbles),
            ]
        ),
    ],
)
def test_the_bound_catches_a_fault_in_the_mlp_alone(
    errors_in_step, converted, tmp_path, case, part, spoil
):
    folder, reference = converted(case)
    (shard,) = shutil.copytree(folder, tmp_path / "copy").glob("*.safetensors")
    tensors = load_file(folder / shard.name)
    for name in tensors:
        if ".mlp." in name and name.endswith(f"_proj.{part}"):
            tensors[name] = spoil(tensors[name])
    save_file(tensors, shard)
    assert max(errors_in_step(shard.parent, reference).values()) > 2 * bound(case)


def test_the_cache_gives_the_logits_of_one_pass(example, converted):
    decoder = example.Decoder(converted("w8a16")[0], len(TOKENS))
    steps = [decoder(TOKENS[:16]), *(decoder([TOKENS[i]], i) for i in range(16, len(TOKENS)))]
    assert error_of(torch.cat(steps[1:]), decoder(TOKENS)[16:].float().cpu()) < 0.03


def test_the_script_prints_the_likeliest_words(example, converted, capsys):
    folder = converted("w4a8, experts")[0]
    decoder, tokens = example.Decoder(folder, 6), [WORDS.index(w) for w in ("<s>", "w1", "w2")]
    for _ in range(3):
        tokens.append(int(decoder(tokens)[-1].argmax()))
    capsys.readouterr()
    example.main([str(folder), "w1 w2", "--tokens", "3"])
    assert capsys.readouterr().out.split() == [WORDS[token] for token in tokens[3:]]

    with pytest.raises(SystemExit):
        example.main([str(folder.with_name("source")), "w1"])
    assert "convert with --format ascend" in capsys.readouterr().err
