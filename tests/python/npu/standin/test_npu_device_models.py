"""transformers and accelerate find the device, and get the CPU's results there."""

import pytest
import torch
import transformers

MODEL = "distilbert/distilgpt2"


def generate(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer("The smallest number that", return_tensors="pt").to(model.device)
    tokens = []
    for do_sample in (False, True):
        torch.manual_seed(0)
        tokens += model.generate(**prompt, max_new_tokens=8, do_sample=do_sample).tolist()
    return tokens


def test_distilgpt2_generates_the_cpus_tokens():
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(MODEL)
    expected = generate(model)
    for moved in (model.to("npu"), load(MODEL, device_map="auto")):
        assert all(parameter.is_npu for parameter in moved.parameters())
        assert moved.lm_head.weight is moved.transformer.wte.weight
        assert generate(moved) == expected


@pytest.mark.parametrize("precision", [{}, {"fp16": True}, {"bf16": True}], ids=str)
def test_the_trainer_trains_saves_and_resumes(tmp_path, precision):
    rows = [{"input_ids": row, "labels": row} for row in (torch.arange(128) % 16).view(16, 8)]

    def train(**options):
        transformers.set_seed(0)
        config = transformers.GPT2Config(
            vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2
        )
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=12,
            save_steps=6,
            logging_steps=1,
            learning_rate=0.02,
            per_device_train_batch_size=4,
            disable_tqdm=True,
            **precision,
        )
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(**options)
        return trainer

    whole = train()
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert whole.model.device.type == "npu"
    assert losses[-1] < 0.75 * losses[0]
    # Dropout is on, so this needs the device's random state as well as the optimizer's.
    resumed = train(resume_from_checkpoint=tmp_path / "checkpoint-6")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
