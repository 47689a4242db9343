"""`python -m ggplug_conformance` is `ggplug conformance`."""

import sys

from ggplug.cli import main

sys.exit(main(["conformance", *sys.argv[1:]]))
