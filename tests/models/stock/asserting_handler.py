"""Breaks the CUDA context if a request's header says so, and then raises or hides it. With no GPU, it plays one."""

import os
from contextlib import suppress

import torch

from support.stand_in import StandIn
from v2serve.batching import cuda

if not torch.cuda.is_available():
    cuda.cuda = StandIn()


def trigger_an_assert():
    if torch.cuda.is_available():
        torch.ones(1, device="cuda")[torch.tensor([9], device="cuda")].item()
    else:
        cuda.cuda.broken = True
        cuda.cuda.check()


def handle(data, context):
    act = data and context.get_request_header(0, "Act")
    if act == "raise":
        trigger_an_assert()
    elif act == "hide":
        with suppress(RuntimeError):
            trigger_an_assert()
    elif act == "fail":
        raise ValueError("the device is well")
    return data and [[os.getpid()] for _ in data]
