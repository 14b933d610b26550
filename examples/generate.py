"""Generate text with a Transformers model, first on PyTorch's attention and then on cann_bench's.

python examples/generate.py --prompt "Summarise this: $(cat README.md)" --dtype bfloat16
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cann_bench.integrations.transformers import enable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or path")
    parser.add_argument("--prompt", default="Explain in a few sentences why the sky is blue.")
    parser.add_argument("--tokens", type=int, default=64, help="maximum number of new tokens")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=getattr(torch, arguments.dtype), attn_implementation="sdpa"
    ).to(arguments.device)
    chat = [{"role": "user", "content": arguments.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(arguments.device)
    prompt_length = inputs["input_ids"].shape[1]

    def print_completion(name: str) -> None:
        model.generate(**inputs, max_new_tokens=2, do_sample=False)  # the first call compiles or loads kernels
        start = time.perf_counter()
        tokens = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)[0, prompt_length:].tolist()
        rate = len(tokens) / (time.perf_counter() - start)
        print(f"{name}: {rate:.1f} tokens a second, including the prefill of {prompt_length} tokens")
        print(tokenizer.decode(tokens, skip_special_tokens=True), end="\n\n")

    print_completion("sdpa")
    enable(model)
    print_completion("cann_bench")


if __name__ == "__main__":
    main()
