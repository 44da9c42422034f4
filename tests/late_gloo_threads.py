"""A rank whose Gloo threads run only once it has nothing left to do, as can happen on a busy machine."""

import atexit
import ctypes
import os
import sys
import time

import torch

from fmlab.runtime.distributed import Ranks


class SlowToFree:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)  # the threads get the GIL, while Python is already exiting


if __name__ == "__main__":
    ranks, core, kept = Ranks.join(torch.device("cpu")), min(os.sched_getaffinity(0)), SlowToFree()
    ranks.barrier()
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, {core})
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    atexit.register(ctypes.PyDLL(None).usleep, 500_000)  # the threads get the core, and queue for the GIL
    sys.setswitchinterval(2)
    ranks.barrier()
