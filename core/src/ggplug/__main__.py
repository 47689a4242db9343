import sys

from ggplug.cli import main

sys.exit(main())
