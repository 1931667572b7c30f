"""`python -m graphsync`."""

import sys

from graphsync.cli.main import main

sys.exit(main())
