"""The test case class and the decorator."""

from __future__ import annotations

import functools
import os
import sys
import unittest
from typing import Any, Callable

from absl import flags
from absl.testing import parameterized

from graphsync import compat
from graphsync.cluster.options import Options
from graphsync.testing import launch, worker
from graphsync.testing.protocol import Order
from graphsync.util.checks import check_seconds, check_whole


class TestCase(parameterized.TestCase):
    """An absltest case whose methods may run in several processes.

    For a `multiprocess` method, `setUp` and `tearDown` run in each task, after `init`.
    """

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        if not flags.FLAGS.is_parsed():  # Under pytest, absltest.main() does not run.
            flags.FLAGS.mark_as_parsed()

    @property
    def shared_dir(self) -> str:
        """An empty folder that all tasks of this test see. `create_tempdir` is each task's own."""
        if worker.order is None:
            raise RuntimeError("shared_dir exists only in a @multiprocess test")
        return worker.order.shared_dir

    def run(self, result: Any = None) -> Any:
        method = getattr(self, self._testMethodName)
        if worker.order is None and getattr(method, "_graphsync_multiprocess", False):
            self.setUp = self.tearDown = lambda: None  # type: ignore[method-assign]
        return super().run(result)


def multiprocess(
    workers: Any = 2,
    ps: int = 0,
    timeout_secs: float = 120,
    *,
    mpi: bool | None = None,
    job_timeout_secs: float | None = 1800,
    **init_options: Any,
) -> Any:
    """Runs a test method in each of several processes, in a job of their own.

    Tests that need the same number of processes share them, so most start within a second.

    Args:
        workers: How many workers run the method.
        ps: How many parameter servers there are. With `block_ps=False` they run it too.
        timeout_secs: After this long the test fails, and shows every task's stack.
        mpi: Whether mpirun starts the processes. By default it does, if it is installed.
        job_timeout_secs: The `timeout_secs` of `init`.
        **init_options: For `init`.
    """
    if not isinstance(workers, int) and (callable(workers) or hasattr(workers, "testcases")):
        return multiprocess()(workers)  # Used without parentheses.
    check_whole("workers", workers, 1)
    check_whole("ps", ps, 0)
    check_seconds("timeout_secs", timeout_secs)
    for name in ("num_ps", "comm", "cluster", "job_name", "task_index"):
        if name in init_options:
            raise TypeError(f"multiprocess sets {name} itself, from workers= and ps=")
    options: dict[str, Any] = dict(init_options, num_ps=ps, timeout_secs=job_timeout_secs)
    Options(**options)

    def decorate(method: Any) -> Callable[..., Any]:
        if hasattr(method, "testcases"):  # We stand above @parameterized.parameters.
            method._test_method = decorate(method._test_method)
            return method

        @functools.wraps(method)
        def wrapper(self: unittest.TestCase, *args: Any, **kwargs: Any) -> Any:
            if worker.order is not None:
                return method(self, *args, **kwargs)
            return launch.run(_order(self, options), workers, ps, mpi, timeout_secs)

        wrapper._graphsync_multiprocess = True  # type: ignore[attr-defined]
        return wrapper

    return decorate


def _order(case: unittest.TestCase, options: dict[str, Any]) -> Order:
    cls = type(case)
    path = getattr(sys.modules[cls.__module__], "__file__", None)
    if path is None or "<locals>" in cls.__qualname__:
        raise TypeError(
            f"the other processes must import {cls.__qualname__}: define it at the top of a file"
        )
    given = [flags.FLAGS[name] for name in flags.FLAGS if flags.FLAGS[name].present]
    return Order(
        module=cls.__module__,
        path=os.path.abspath(path),
        case=cls.__qualname__,
        method=case._testMethodName,
        options=options,
        sys_path=list(sys.path),
        cwd=os.getcwd(),
        flags=[line for flag in given for line in flag.serialize().splitlines()],
        v1_modes=compat.v1_modes(),
    )
