"""Giving every rank of DistributedDataParallel the layouts of its first.

DDP copies the first rank's parameters to the others, and adds up gradients slot by slot. But ranks
measure for themselves, and may even have pruned differently, so the slots must be made to agree.
"""

from torch import distributed, nn

from . import arrangement, transactions


def _agree(owner: nn.Module, name: str, model: nn.Module | None) -> None:
    """Called whenever a module gains another. DDP's constructor does so before it looks inside."""
    if name != "module" or not isinstance(owner, nn.parallel.DistributedDataParallel):
        return
    if model is None or not any(arrangement.MARK in vars(each) for each in model.modules()):
        return
    shared = [arrangement.layouts_of(model)]
    distributed.broadcast_object_list(shared, group=owner.process_group, group_src=0)
    # The parameters stay the same objects, since an optimiser may hold them already.
    arrangement.arrange(model, shared[0], reuses=True)
    transactions.settle(model)


def watch() -> None:
    nn.modules.module.register_module_module_registration_hook(_agree)
