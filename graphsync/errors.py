"""The errors, under the import path that programs may use."""

from graphsync.util.errors import *  # noqa: F403
