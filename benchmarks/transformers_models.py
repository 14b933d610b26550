"""Time Transformers models end to end, with cann_bench and with PyTorch's attention.

    python benchmarks/transformers_models.py                  # every row
    python benchmarks/transformers_models.py deepseek decode  # the rows whose names have all of these words

Both models share their weights and run in alternating rounds. Each time is a median. Ours is the model after `enable`,
so its default cache also grows in place. The "absorbed" baseline is the same layer with the same absorbed projections,
and plain matmuls for its attention; their fastest dtype depends on the processor.
The "unquantized" baseline is cann_bench with its default cache, and those rows time one step of `generate`.
"""

import copy
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import pairwise

import torch
import transformers as hf
from model_timing import RoundPair, Row, TimedRound, main, time_call
from torch import Tensor, nn
from transformers.masking_utils import create_causal_mask

from cann_bench.integrations.transformers import enable
from cann_bench.integrations.transformers.growing_cache import add_growth_hooks

SMOL_LM, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
DECODE_STEPS = 8  # per round


def make_model_pair(model: hf.PreTrainedModel) -> tuple[hf.PreTrainedModel, hf.PreTrainedModel]:
    """Return `model`, and a copy that shares its parameters and runs on cann_bench."""
    return model.eval(), enable(copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}))


@lru_cache(maxsize=1)
def load_model_pair(name: str, dtype: torch.dtype) -> tuple[hf.PreTrainedModel, hf.PreTrainedModel]:
    loader = hf.AutoModelForCausalLM if name == SMOL_LM else hf.AutoModel
    return make_model_pair(loader.from_pretrained(name, dtype=dtype, attn_implementation="sdpa"))


def prepare_forward(name: str, dtype: torch.dtype, **inputs: object) -> RoundPair:
    baseline, ours = (partial(model, **inputs) for model in load_model_pair(name, dtype))
    return lambda: [time_call(baseline)], lambda: [time_call(ours)]


def prepare_smol_prefill(dtype: torch.dtype, length: int) -> RoundPair:
    return prepare_forward(SMOL_LM, dtype, input_ids=torch.randint(1000, (1, length)), logits_to_keep=1)


def prepare_whisper() -> RoundPair:
    inputs = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.randint(1000, (1, 16))}
    return prepare_forward(WHISPER, torch.float32, **inputs)


def decode_token(model: hf.PreTrainedModel, cache: hf.Cache) -> object:
    return model(torch.tensor([[1]]), cache=cache)


def make_decode_round(
    model: hf.PreTrainedModel, decode_step: Callable, make_cache: Callable[[], hf.Cache], kv_states: list[Tensor]
) -> TimedRound:
    """Return a round of decode steps on a new cache of `kv_states`. Random values take as long as real ones."""

    def run_round() -> list[float]:
        cache = make_cache()
        for layer in range(len(cache.layers)):
            cache.update(*kv_states, layer)
        decode_token(model, cache)
        return [time_call(partial(decode_step, model, cache)) for _ in range(DECODE_STEPS)]

    return run_round


def prepare_smol_decode(dtype: torch.dtype, context: int, static: bool) -> RoundPair:
    models = load_model_pair(SMOL_LM, dtype)
    config = models[0].config
    kv_states = list(torch.randn(2, 1, config.num_key_value_heads, context, config.head_dim, dtype=dtype))
    make_cache = (
        partial(hf.StaticCache, config, context + DECODE_STEPS + 1)
        if static
        else partial(hf.DynamicCache, config=config)
    )
    baseline, ours = (make_decode_round(model, decode_token, make_cache, kv_states) for model in models)
    return baseline, ours


def make_generate_round(model: hf.PreTrainedModel, kv_states: list[Tensor]) -> TimedRound:
    """Return a round that times the steps of `generate` after `kv_states`, then crops the cache back to them."""
    batch, _, context, _ = kv_states[0].shape
    cache, prompt = hf.DynamicCache([kv_states] * model.config.num_hidden_layers), torch.ones(batch, context + 1).long()

    def run_round() -> list[float]:
        times: list[float] = []

        def record_time(ids: Tensor, scores: Tensor) -> Tensor:
            times.append(time.perf_counter())
            return scores

        options = {"min_new_tokens": DECODE_STEPS + 1, "max_new_tokens": DECODE_STEPS + 1, "do_sample": False}
        model.generate(prompt, attention_mask=prompt, cache=cache, logits_processor=[record_time], **options)
        cache.crop(context - cache.get_seq_length())
        return [end - start for start, end in pairwise(times)]  # excludes the first step, which grows the cache

    return run_round


def prepare_smol_int8(dtype: torch.dtype, context: int, batch: int) -> RoundPair:
    unquantized = load_model_pair(SMOL_LM, dtype)[1]
    quantized, config = enable(make_model_pair(unquantized)[1], kv_cache="int8"), unquantized.config
    kv_states = list(torch.randn(2, batch, config.num_key_value_heads, context, config.head_dim, dtype=dtype))
    return make_generate_round(unquantized, kv_states), make_generate_round(quantized, kv_states)


def make_deepseek_config() -> hf.DeepseekV2Config:
    """Return the config of one layer with DeepSeek-V2-Lite's attention. Its other modules are small, and not timed."""
    return hf.DeepseekV2Config(
        hidden_size=2048,
        num_attention_heads=16,
        q_lora_rank=None,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        num_hidden_layers=1,
        first_k_dense_replace=1,
        intermediate_size=8,
        vocab_size=8,
        attn_implementation="sdpa",
    )


def attend_absorbed(
    dtype: torch.dtype,
    layer: nn.Module,
    query: Tensor,
    latent: Tensor,
    rope: Tensor,
    *_: object,
    scaling: float,
    **__: object,
) -> tuple[Tensor, None]:
    """Compute one decode step of one sequence with plain matmuls in `dtype`, whose rows are the heads."""
    head_dims = layer.qk_nope_head_dim, layer.v_head_dim
    latent, rope = latent[0, 0].to(dtype), rope[0, 0].to(dtype)
    key_weight, value_weight = layer.kv_b_proj.weight.view(layer.num_heads, sum(head_dims), -1).split(head_dims, 1)
    q = torch.bmm(query[0, ..., : head_dims[0]], key_weight)[:, 0].to(dtype)
    scores = torch.addmm(query[0, :, 0, head_dims[0] :].to(dtype) @ rope.T, q, latent.T, beta=scaling, alpha=scaling)
    latent_out = (scores.softmax(-1, dtype=torch.float32).to(dtype) @ latent).to(query.dtype)
    return torch.bmm(value_weight, latent_out[:, None].mT).view(1, 1, layer.num_heads, -1), None


def prepare_deepseek_decode(dtype: torch.dtype, context: int, absorbed_dtype: torch.dtype | None = None) -> RoundPair:
    models = make_model_pair(hf.DeepseekV2Model(make_deepseek_config()).to(dtype))
    add_growth_hooks(models[1].layers[0].self_attn)  # the layer is called directly, which bypasses the model's hooks
    if absorbed_dtype:
        hf.AttentionInterface.register("absorbed", partial(attend_absorbed, absorbed_dtype))
        models[0].set_attn_implementation("absorbed")
        models[0].layers[0].self_attn.expand_kv = lambda latent, rope: (latent, rope)
    config = models[0].config
    hidden = torch.randn(1, 1, config.hidden_size, dtype=dtype)
    rope_embeddings = models[0].rotary_emb(hidden, torch.tensor([[context]]))
    kv_states = [torch.randn(1, 1, context, dim, dtype=dtype) for dim in (config.kv_lora_rank, config.qk_rope_head_dim)]

    def decode_step(model: hf.PreTrainedModel, cache: hf.Cache) -> Tensor:
        mask = create_causal_mask(model.config, hidden, None, cache)
        attention = model.layers[0].self_attn
        return attention(hidden, attention_mask=mask, cache=cache, position_embeddings=rope_embeddings)[0]

    expected, actual = (decode_step(model, hf.DynamicCache([kv_states])).float() for model in models)
    if not (actual - expected).norm() <= 0.05 * expected.norm():
        raise RuntimeError("the outputs of cann_bench and the baseline differ by over 5% in L2 norm")
    make_cache = partial(hf.DynamicCache, config=config)
    baseline, ours = (make_decode_round(model, decode_step, make_cache, kv_states) for model in models)
    return baseline, ours


def iter_rows() -> Iterator[Row]:
    for name, dtype in ("float32", torch.float32), ("bfloat16", torch.bfloat16):
        for length in 16, 128, 1024:
            yield Row(f"SmolLM2 {name} prompt {length}", "sdpa", partial(prepare_smol_prefill, dtype, length))
        for context in 16, 1024, 8000:
            for cache_type in "default", "static":
                make_rounds = partial(prepare_smol_decode, dtype, context, static=cache_type == "static")
                yield Row(f"SmolLM2 {name} decode {context} {cache_type} cache", "sdpa", make_rounds)
        for batch in 1, 8:
            make_rounds = partial(prepare_smol_int8, dtype, 8000, batch)
            yield Row(f"SmolLM2 {name} generate 8000 batch {batch} int8 cache", "unquantized", make_rounds)
    yield Row("Whisper-tiny float32 30 seconds", "sdpa", prepare_whisper)
    layer = "DeepSeek-V2-Lite layer"
    yield Row(f"{layer} float32 decode 4096", "sdpa", partial(prepare_deepseek_decode, torch.float32, 4096))
    for baseline, dtype in ("absorbed", torch.bfloat16), ("absorbed, float32", torch.float32):
        make_rounds = partial(prepare_deepseek_decode, torch.bfloat16, 4096, dtype)
        yield Row(f"{layer} bfloat16 decode 4096", baseline, make_rounds)


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    main(__doc__, list(iter_rows()), ["transformers"])
