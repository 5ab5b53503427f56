"""Injected models under `torch.compile(backend="ust")`: python benchmarks/compiled.py [SUITE ...]

It downloads DistilBERT and SmolLM2-135M from Hugging Face. torch's backend needs a C++ compiler.
"""

import copy
import time

import torch
from models import (
    DISTILBERT,
    SMOL,
    CsrLinear,
    OneDnnLinear,
    cold_and_warm,
    command,
    pruned,
    record,
    tokens,
    with_layers,
)
from report import markdown_table

import ust.torch

CASES = {"SmolLM2": (SMOL, 1), "DistilBERT": (DISTILBERT, 128)}


def contenders(name):
    """Pruned to 90% zeros; and the input."""
    model, x = pruned(CASES[name][0], 0.9), tokens(CASES[name][1])
    ust.torch.inject(injected := copy.deepcopy(model), x)
    return {
        "eager": model,
        "oneDNN": with_layers(model, OneDnnLinear, x.numel()),
        "torch CSR": with_layers(model, CsrLinear, x.numel()),
        "injection alone": injected,
        "ust": torch.compile(injected, backend="ust"),
    }, x


def smollm(report):
    """SmolLM2-135M without its tied head, on one token."""
    report.start(work := "SmolLM2, 90% zeros")
    record(report, *contenders("SmolLM2"))
    for peer in ("eager", "oneDNN", "torch CSR", "injection alone"):
        report.compare(work, peer)


def distilbert(report):
    """DistilBERT on 128 tokens. torch's backend is timed as it comes and with frozen weights."""
    report.start(work := "DistilBERT, 90% zeros")
    models, x = contenders("DistilBERT")
    for name, options in (("torch.compile", {}), ("frozen", {"freezing": True})):
        with torch._inductor.config.patch(options):
            models[name] = torch.compile(copy.deepcopy(models["eager"]), options=options)
            models[name](x)
    record(report, models, x)
    report.compare(work, "the best peer", ["torch.compile", "frozen", "oneDNN", "torch CSR"])
    report.compare(work, "injection alone")


def compiling(report):
    """The first call of an injected model, in a new process each time."""
    rows = [
        [name, *cold_and_warm(f"import compiled; compiled.first_call({name!r})")] for name in CASES
    ]
    report.notes.append(markdown_table(["Model", "Cold cache", "Warm cache"], rows))


@torch.no_grad()
def first_call(name):
    model, x = pruned(CASES[name][0], 0.9), tokens(CASES[name][1])
    ust.torch.inject(model, x)
    start = time.perf_counter()
    torch.compile(model, backend="ust")(x)
    print(f"{time.perf_counter() - start:.1f} s")


SUITES = {"smollm": smollm, "distilbert": distilbert, "compiling": compiling}


if __name__ == "__main__":
    command(SUITES)()
