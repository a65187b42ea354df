"""Run a command on the stand-in. STAND_IN_GRAPHS=FILE lists each captured graph's kernels."""

import argparse
import sys

from . import run

parser = argparse.ArgumentParser("python -m tests.cuda_stand_in", description=__doc__)
parser.add_argument("--devices", type=int, choices=(1, 2), default=1)
parser.add_argument("--agreeing", action="store_true", help="pass every comparison with a reference")
parser.add_argument("command", nargs=argparse.REMAINDER)
sys.exit(run(**vars(parser.parse_args())).returncode)
