"""A worker extension, through which a test sees what a running server holds."""

import gc

import psutil
import torch

from attnc import Op
from attnc.targets.cuda.driver import Module


class Probe:
    def usage(self):
        gc.collect()
        # vLLM freezes what it made at start-up, and the collector lists only the rest.
        made = [each for each in gc.get_objects() if type(each) in (Op, Module)]
        return {
            "late_builds": len(made),
            "device_held": torch.cuda.memory_allocated(),
            "device_reserved": torch.cuda.memory_reserved(),
            "host": psutil.Process().memory_info().rss,
        }
