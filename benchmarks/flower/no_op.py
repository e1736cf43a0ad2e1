"""Lowtide's command line or agent, with training and evaluation taken out, so that a round is its overhead alone.

Usage: python no_op.py lowtide|device_agent ARGUMENTS...
"""

import runpy
import sys

from lowtide_core.learning.workloads.interface import Update
from lowtide_core.learning.workloads.supervised import Supervised

Supervised.train = lambda self, model, context: Update(model, 1)
Supervised.evaluate = Supervised.warm_up = lambda *_: {}
runpy.run_module(sys.argv.pop(1), run_name="__main__")
