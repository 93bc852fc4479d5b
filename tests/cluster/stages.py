"""Stages for fork servers, each of which notes the process that ran it."""

import os
import sys
import threading

RAN_IN = {}


def first():
    import numpy.random  # noqa: F401 (it seeds itself as it is imported)

    RAN_IN["first"] = os.getpid()


def second():
    RAN_IN["second"] = os.getpid()
    os.environ["SET_BY_A_LIBRARY"] = "1"


def with_a_thread():
    RAN_IN["with_a_thread"] = os.getpid()
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def ran_in():
    return RAN_IN


def has_torch():
    return "torch" in sys.modules


def state():
    import numpy
    import torch

    return {
        "threads": torch.get_num_threads(),
        "draws": (torch.rand(1).item(), numpy.random.rand()),
        "leads_its_group": os.getpgrp() == os.getpid(),
        "variables": dict(os.environ),
    }
