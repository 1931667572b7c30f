"""The logger."""

import logging

logger = logging.getLogger("graphsync")
