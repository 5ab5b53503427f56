"""DistilBERT fills in a word, before and after pruning. It downloads 270 MB.

Pruning this hard without retraining costs accuracy. `inject` keeps the pruned model's own output.
"""

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import ust.torch

NAME = "distilbert/distilbert-base-uncased"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForMaskedLM.from_pretrained(NAME)
inputs = tokenizer("The capital of France is [MASK].", return_tensors="pt")


@torch.no_grad()
def guess(label: str) -> torch.Tensor:
    scores = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id][0]
    print(f"{label}: {', '.join(tokenizer.convert_ids_to_tokens(scores.topk(3).indices))}")
    return scores


guess("dense")
ust.torch.prune(model, 0.5)
pruned = guess("pruned")
report = ust.torch.inject(model, inputs)
torch.testing.assert_close(guess("injected"), pruned, rtol=1e-3, atol=1e-3)
print(report)
