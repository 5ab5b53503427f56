"""A pruned language model writes the same text, faster. It downloads 270 MB.

Pass another model's name to try that, such as distilbert/distilgpt2. At 90% zeros and without
retraining, the text is nonsense: what `inject` keeps is the pruned model's own output.
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ust.torch

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
prompt = tokenizer("Sparse matrices are", return_tensors="pt")


def write(label: str) -> None:
    options = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    model.generate(**prompt, max_new_tokens=2, **options)  # to warm up
    start = time.perf_counter()
    tokens = model.generate(**prompt, min_new_tokens=24, max_new_tokens=24, **options)
    rate = 24 / (time.perf_counter() - start)
    print(f"{label}, {rate:.0f} tokens/s: {tokenizer.decode(tokens[0])!r}")


write("dense")
ust.torch.prune(model, 0.9)
write("pruned")
# Most of the time goes on one token after another, so that is the example. Prompts work as well.
report = ust.torch.inject(model, prompt.input_ids[:, :1])
write("injected")
print("The output head stays dense:", report["lm_head"].reason)
