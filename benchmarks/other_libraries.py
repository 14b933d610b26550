"""Time models from PyTorch and other libraries end to end, with and without `cann_bench.activate()`.

    python benchmarks/other_libraries.py                 # every row
    python benchmarks/other_libraries.py encoder eval    # the rows whose names have all of these words

One model runs both ways in alternating rounds, and each time is a median. All but MiniLM have random weights, at the
sizes of the original Transformer's encoder, ViT-B/16, Stable Diffusion 1.5's UNet and DiT-XL/2.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import diffusers
import torch
import transformers
from diffusers.models.attention import BasicTransformerBlock
from model_timing import RoundPair, Row, main, time_call
from sentence_transformers import SentenceTransformer
from torch import nn

import cann_bench
from cann_bench.integrations.transformers import enable


def make_activation_rounds(call: Callable[[], object]) -> RoundPair:
    """Return rounds of `call` without and with `activate()`. Short calls repeat, as activation evicts CPU caches."""
    repeats = max(min(int(0.1 / time_call(call)), 20), 1)

    def run_round() -> list[float]:
        return [time_call(call) for _ in range(repeats)]

    def run_activated_round() -> list[float]:
        with cann_bench.activate() as activation:
            times = run_round()
        if activation.passed_on or not activation.served:
            raise RuntimeError(f"not every attention call ran on cann_bench: {activation}")
        return times

    return run_round, run_activated_round


def prepare_encoder(batch: int, tokens: int, training: bool = False, padded: bool = False) -> RoundPair:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6).train(training)
    x = torch.randn(batch, tokens, 512)
    padding = torch.arange(tokens) >= torch.linspace(tokens // 8, tokens, batch)[:, None] if padded else None

    @torch.enable_grad()
    def train_step() -> None:
        model.zero_grad()
        model(x, src_key_padding_mask=padding).square().mean().backward()

    return make_activation_rounds(train_step if training else partial(model, x, src_key_padding_mask=padding))


def prepare_vit(size: int) -> RoundPair:
    model = transformers.ViTModel(transformers.ViTConfig(image_size=size, attn_implementation="sdpa")).eval()
    return make_activation_rounds(partial(model, torch.randn(1, 3, size, size)))


def prepare_minilm(text_count: int, word_count: int, use_enable: bool) -> RoundPair:
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    batch = [" ".join(["word"] * (word_count - i * word_count // (2 * text_count))) for i in range(text_count)]
    if not use_enable:
        return make_activation_rounds(partial(model.encode, batch))
    enabled_model = enable(copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}))
    return lambda: [time_call(partial(model.encode, batch))], lambda: [time_call(partial(enabled_model.encode, batch))]


def prepare_unet(size: int, dtype: torch.dtype) -> RoundPair:
    model = diffusers.UNet2DConditionModel(cross_attention_dim=768).eval().to(dtype)
    latents, prompt = torch.randn(1, 4, size, size, dtype=dtype), torch.randn(1, 77, 768, dtype=dtype)
    return make_activation_rounds(partial(model, latents, 500, prompt))


def prepare_unet_block() -> RoundPair:
    """Return rounds of one of the UNet's outermost transformer blocks, which has no convolution."""
    block = BasicTransformerBlock(320, 8, 40, cross_attention_dim=768).eval().bfloat16()
    tokens, prompt = torch.randn(1, 64 * 64, 320).bfloat16(), torch.randn(1, 77, 768).bfloat16()
    return make_activation_rounds(partial(block, tokens, encoder_hidden_states=prompt))


def prepare_dit(size: int) -> RoundPair:
    model = diffusers.DiTTransformer2DModel(sample_size=size).eval()
    return make_activation_rounds(partial(model, torch.randn(1, 4, size, size), torch.tensor([500]), torch.tensor([1])))


def iter_rows() -> Iterator[Row]:
    for mode in "eval", "training":
        for tokens in 8, 128, 512, 2048:
            make_rounds = partial(prepare_encoder, 1, tokens, training=mode == "training")
            yield Row(f"encoder {mode} {tokens} tokens", "PyTorch", make_rounds)
    yield Row("encoder eval padded batch 8 x 512", "PyTorch", partial(prepare_encoder, 8, 512, padded=True))
    for size in 224, 512:
        yield Row(f"ViT {size} pixels", "PyTorch", partial(prepare_vit, size))
    for mode in "activate", "enable":
        for text_count, word_count in (1, 8), (32, 250):
            make_rounds = partial(prepare_minilm, text_count, word_count, mode == "enable")
            yield Row(f"MiniLM {mode} {text_count} x {word_count} words", "PyTorch", make_rounds)
    for size in 16, 64:
        yield Row(f"UNet float32 {size} latents", "PyTorch", partial(prepare_unet, size, torch.float32))
    yield Row("UNet block bfloat16 64 latents", "PyTorch", prepare_unet_block)
    # Without these instructions, PyTorch's bfloat16 convolutions take many minutes per forward pass.
    if any(map(torch.cpu.get_capabilities().get, ("avx512_bw", "bf16"))):
        yield Row("UNet bfloat16 64 latents", "PyTorch", partial(prepare_unet, 64, torch.bfloat16))
    for size in 32, 64:
        yield Row(f"DiT {size} latents", "PyTorch", partial(prepare_dit, size))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    main(__doc__, list(iter_rows()), ["transformers", "sentence-transformers", "diffusers"])
