"""A small model with one outlying layer, and `lowcast calibrate` run on it."""

import re

import pytest
import torch
import transformers

from calibration_runs import TEXT, TINY, save_tokenizer
from lowcast._cli import main
from lowcast._files import activation_scales


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **TINY, hidden_size=32, intermediate_size=2048, max_position_embeddings=64
    )
    model = transformers.LlamaForCausalLM(config)
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data[0] *= 3000
    mlp.down_proj.weight.data[:, 0] /= 3000
    folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture
def calibrate(llama, tmp_path, monkeypatch, capsys):
    """Returns the scales and the report, or the error's one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def calibrate(*options, data=TEXT, name="data.txt", model=llama, fails=False):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        before = sorted(tmp_path.iterdir())
        capsys.readouterr()
        own = () if "--data" in options else ("--data", name)
        status = main(["calibrate", str(model), *own, *options])
        out, err = capsys.readouterr()
        if not fails:
            assert status == 0, err
            return activation_scales.read("calibration.json"), out
        assert (status, out, sorted(tmp_path.iterdir())) == (1, "", before)
        assert re.fullmatch("lowcast: error: .*\n", err)
        return err

    return calibrate
