import sys

from visuomotor.cli import run

sys.exit(run())
