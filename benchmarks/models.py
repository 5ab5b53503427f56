"""Pruned models through their own `forward`: python benchmarks/models.py [SUITE ...]

It downloads DistilBERT, SmolLM2-135M and ResNet-18 from Hugging Face.
"""

import copy
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial

import click
import torch
import transformers
from layers import csr_ways, fastest
from report import Report, markdown_table
from torch import nn

import ust.torch
from ust.timing import WrongAnswer, interleave, race, take_turn

DISTILBERT = "distilbert/distilbert-base-uncased"
SMOL = "HuggingFaceTB/SmolLM2-135M"
RESNET = "microsoft/resnet-18"


class OneDnnLinear(nn.Module):
    """With its weight packed for a number of tokens, as `torch.compile` does it."""

    def __init__(self, layer, tokens):
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), tokens)
        self.bias = layer.bias

    def forward(self, x):
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


class CsrLinear(nn.Module):
    """With 32-bit indices, and the fastest of torch's ways to multiply by it."""

    def __init__(self, layer, tokens):
        super().__init__()
        ways, kind = csr_ways(layer, tokens), (layer.weight.shape, tokens)
        if kind not in self.choices:
            self.choices[kind] = ways.index(fastest(ways, torch.randn(tokens, layer.in_features)))
        self.multiply = ways[self.choices[kind]]

    choices = {}  # noqa: RUF012

    def forward(self, x):
        return self.multiply(x.view(-1, x.shape[-1])).view(*x.shape[:-1], -1)


def csr_parameter(layer, tokens):
    """The usual way to use CSR: in place of the weight, through `F.linear`."""
    layer.weight = nn.Parameter(layer.weight.detach().to_sparse_csr(), requires_grad=False)
    return layer


def with_layers(model, kind, tokens):
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, kind(child, tokens))
    return model


def pruned(name, amount):
    """Without a head, so that nothing is tied to the embedding."""
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    ust.torch.prune(model, amount)
    return model


def compare(model, x, report, with_peers=True):
    """Times the model as it is, injected, and with the peers' linear layers."""
    models = {"eager": model, "ust": copy.deepcopy(model)}
    injection = ust.torch.inject(models["ust"], x)
    if report.verbose:
        print(injection, file=sys.stderr)
    if with_peers:
        models["oneDNN"] = with_layers(model, OneDnnLinear, x.numel())
        models["torch CSR"] = with_layers(model, CsrLinear, x.numel())
    if x.numel() == 1:
        models["a CSR parameter"] = with_layers(model, csr_parameter, 1)
    record(report, models, x)
    return injection


def record(report, models, x):
    expected = models["eager"](x).last_hidden_state
    for name, each in models.items():
        if (each(x).last_hidden_state - expected).abs().max() > 1e-4 * expected.abs().max():
            raise WrongAnswer(f"{name} differs from the pruned dense model")
    turns = {
        name: partial(take_turn, partial(each, x), 0.03, 0.05) for name, each in models.items()
    }
    report.record(interleave(turns, rounds=9))


def tokens(count):
    return torch.randint(1000, 30000, (1, count), generator=torch.Generator().manual_seed(0))


def distilbert(report, amount):
    """DistilBERT on 128 tokens."""
    report.start(work := f"DistilBERT, {amount:.0%} zeros")
    layers = compare(pruned(DISTILBERT, amount), tokens(128), report).layers
    report.compare(work, "the best peer", ["eager", "oneDNN", "torch CSR"])
    report.compare(work, "eager")
    smaller = sum(each.bytes_before for each in layers) / sum(each.bytes_after for each in layers)
    report.notes.append(f"The linear weights are {smaller:.1f} times smaller.")


def smollm(report):
    """SmolLM2-135M without its tied head, on one token."""
    report.start(work := "SmolLM2, 90% zeros")
    compare(pruned(SMOL, 0.9), tokens(1), report)
    for peer in ("eager", "oneDNN", "torch CSR", "a CSR parameter"):
        report.compare(work, peer)


def resnet(report):
    """ResNet-18 on one image of 224 by 224."""
    report.start(work := "ResNet-18, 90% zeros")
    compare(pruned(RESNET, 0.9), torch.randn(1, 3, 224, 224), report, with_peers=False)
    report.compare(work, "eager")


def sizes(report):
    """A block of two layers, injected for one number of tokens and then run on others."""
    for amount in (0.3, 0.5, 0.7, 0.9, 0.98):
        torch.manual_seed(0)
        dense = nn.Sequential(nn.Linear(768, 3072), nn.ReLU(), nn.Linear(3072, 768))
        ust.torch.prune(dense, amount)
        for example in (1, 128):
            ust.torch.inject(model := copy.deepcopy(dense), torch.randn(example, 768))
            for count in (1, 2, 3, 5, 16, 50, 256, 1000):
                report.start(f"injected for {example}, run on {count}")
                x = torch.randn(count, 768)
                torch.testing.assert_close(model(x), dense(x), rtol=1e-4, atol=1e-4)
                report.record(race({"ust": partial(model, x), "eager": partial(dense, x)}, 3))
                report.compare(f"{amount:.0%} zeros", "eager")


def injecting(report):
    """The time that `inject` takes on DistilBERT at 90% zeros, in a new process each time."""
    times = cold_and_warm("import models; models.time_injection()")
    report.notes.append(markdown_table(["Cold cache", "Warm cache"], [times]))


def cold_and_warm(code):
    """What the code prints in two new processes, which share a new cache."""
    paths = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"UST_CACHE_DIR": folder, "PYTHONPATH": paths}
        run = partial(subprocess.check_output, env=environment, text=True)
        return [run([sys.executable, "-c", code]).strip() for _ in range(2)]


def time_injection():
    model = pruned(DISTILBERT, 0.9)
    start = time.perf_counter()
    ust.torch.inject(model, tokens(128))
    print(f"{time.perf_counter() - start:.1f} s")


SUITES = {
    **{f"distilbert-{share}": partial(distilbert, amount=share / 100) for share in (90, 70, 50)},
    "smollm": smollm,
    "resnet": resnet,
    "sizes": sizes,
    "inject": injecting,
}
warnings.filterwarnings("ignore", "Sparse CSR")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def command(known):
    """The command line of a script with these suites."""

    @click.command(epilog=f"Suites: {', '.join(known)}.")
    @click.argument("suites", nargs=-1, type=click.Choice(list(known)), metavar="[SUITE]...")
    @click.option("--verbose", is_flag=True, help="Print each injection, and every time.")
    @torch.no_grad()
    def main(suites, verbose):
        """Run the suites, all by default. A ratio is the peer's median time over ust's."""
        for name in suites or known:
            suite = known[name]
            print(f"\n## {name}\n\n{getattr(suite, 'func', suite).__doc__}\n", flush=True)
            suite(report := Report(verbose))
            report.print()

    return main


if __name__ == "__main__":
    command(SUITES)()
