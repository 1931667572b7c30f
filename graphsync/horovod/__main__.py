"""A worker of horovod.run."""

from graphsync.horovod import runner

runner.work()
