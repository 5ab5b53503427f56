"""ResNet-18 with sparse convolutions. It downloads 47 MB.

Pruning this hard without retraining costs accuracy. `inject` keeps the pruned model's own output.
"""

import torch
from transformers import AutoModelForImageClassification

import ust.torch

model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
image = torch.randn(1, 3, 224, 224)

ust.torch.prune(model, 0.9, globally=True)
with torch.no_grad():
    pruned = model(image).logits
    print(ust.torch.inject(model, image))
    torch.testing.assert_close(model(image).logits, pruned, rtol=1e-3, atol=1e-3)
