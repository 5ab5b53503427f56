"""Two gloo ranks on this machine, which can fail but never hang."""

import faulthandler
import os
import sys
from datetime import timedelta

import torch
from torch import distributed

SECONDS = 120


def on_two_ranks(check, folder):
    torch.multiprocessing.spawn(_rank, (check, (folder / "meeting").as_uri()), 2)


def _rank(rank, check, meeting):
    faulthandler.dump_traceback_later(SECONDS, exit=True)  # which needs no GIL
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    distributed.init_process_group("gloo", meeting, timedelta(seconds=SECONDS), 2, rank)
    check()
    distributed.barrier()
    # Teardown can deadlock in torch: if DDP is a group's last owner, it holds the GIL while it
    # waits for gloo's threads, and they need the GIL to free their last tensors.
    os._exit(0)
