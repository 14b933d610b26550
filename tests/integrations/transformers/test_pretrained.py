"""Models with real weights, from the Hugging Face Hub."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, WhisperFeatureExtractor, WhisperForConditionalGeneration

from cann_bench.integrations.transformers import disable, enable

pytestmark = [pytest.mark.download, pytest.mark.slow]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"


def test_smollm2_generates_the_same_greedy_tokens():
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    questions = ["Why is the sky blue?", "Write a short story about a lighthouse keeper who collects old maps."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    options = {**inputs, "min_new_tokens": 24, "max_new_tokens": 24, "do_sample": False}
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="eager")
    expected = model.generate(**options)
    enable(model)
    assert torch.equal(model.generate(**options), expected)
    assert torch.equal(model.generate(**options, cache_implementation="static"), expected)


@torch.no_grad()
def test_whisper_gives_the_same_logits():
    seconds = torch.arange(32_000) / 16_000
    chirp = torch.sin(2000 * seconds**2).numpy()
    inputs = WhisperFeatureExtractor.from_pretrained(WHISPER)(chirp, sampling_rate=16_000, return_tensors="pt")
    inputs["decoder_input_ids"] = torch.tensor([[50258, 50259, 50359, 50363, 440, 1626, 295]])
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER, attn_implementation="eager")
    expected = model(**inputs).logits
    torch.testing.assert_close(enable(model)(**inputs).logits, expected, rtol=1e-4, atol=1e-3)


def test_the_manuals_continuous_batching_gives_sdpas_tokens():
    page = (Path(__file__).parents[3] / "docs" / "transformers.md").read_text("utf-8")
    exec(re.search(r"## Continuous batching.*?```python\n(.*?)```", page, re.DOTALL)[1], namespace := {})
    model = disable(namespace["model"])
    for prompt, result in zip(namespace["prompts"], namespace["results"].values(), strict=True):
        expected = model.generate(torch.tensor([prompt]), namespace["greedy"])
        assert result.generated_tokens == expected[0, len(prompt) :].tolist()


def test_the_example_runs():
    script = Path(__file__).parents[3] / "examples" / "generate.py"
    output = subprocess.check_output([sys.executable, script, "--tokens", "4"], text=True)
    assert output.count("tokens a second") == 2
