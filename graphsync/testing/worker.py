"""A process that runs tests on order, each as a task of a new job."""

from __future__ import annotations

import faulthandler
import importlib
import importlib.util
import operator
import os
import queue
import sys
import threading
import traceback
import unittest
from multiprocessing.connection import Client
from typing import Any

from absl import flags

from graphsync import compat
from graphsync.cluster import world
from graphsync.process import exits
from graphsync.runtime import api
from graphsync.session import estimator
from graphsync.testing.protocol import DUMP_STACKS, Order, Report
from graphsync.util import errors

order: Order | None = None  # The test that is running, if this process is a task.


def main() -> None:
    global order
    folder, *given = sys.argv[1:]
    estimator.install()
    position = int(given[0]) if given else world.import_mpi().COMM_WORLD.Get_rank()
    stacks = open(os.path.join(folder, f"stack-{position}"), "w")
    faulthandler.register(DUMP_STACKS, stacks)
    connection = Client(os.path.join(folder, "socket"))
    connection.send((position, os.getpid()))
    orders: queue.Queue[Order] = queue.Queue()

    def listen() -> None:
        try:
            while True:
                orders.put(connection.recv())
        except (EOFError, OSError):
            exits.exit_now(1)  # Even in the middle of a test that hangs.

    threading.Thread(target=listen, name="graphsync-orders", daemon=True).start()
    while True:
        order = orders.get()
        try:
            report = _run(order, os.path.join(folder, f"tmp-{position}"))
        except BaseException:
            report = Report(traceback.format_exc())
        sys.stdout.flush()
        sys.stderr.flush()
        if report.failure is not None:
            connection.send(report)  # First, as leaving might hang too.
        _leave(report)
        if report.failure is None:
            connection.send(report)


def _run(order: Order, scratch: str) -> Report:
    api.forget()
    os.chdir(order.cwd)
    sys.path[:] = order.sys_path
    case = operator.attrgetter(order.case)(_load(order))(order.method)
    flags.FLAGS(["task", *order.flags, f"--test_tmpdir={scratch}"], known_only=True)
    compat.enter_v1_modes(order.v1_modes)
    compat.tf.reset_default_graph()
    try:
        api.init(**order.options)
    except SystemExit:
        return Report()  # A ps that has served.
    except errors.PeerFailedError as error:
        return Report(f"PeerFailedError: {error}")
    result = unittest.TestResult()
    unittest.TestSuite([case]).run(result)
    problems = result.errors + result.failures + result.expectedFailures
    if problems:
        return Report("\n".join(f"{test}\n{text}" for test, text in problems))
    return Report(skip=result.skipped[0][1] if result.skipped else None)


def _load(order: Order) -> Any:
    name = order.module
    if name == "__main__":
        name = "_main_" + os.path.splitext(os.path.basename(order.path))[0]
    else:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:  # pytest can import files that are not on the path.
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, order.path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _leave(report: Report) -> None:
    if api.is_initialized():
        job = api.current()
        failed = errors.PeerFailedError(f"the test failed on {job.layout.me}")
        job.leave(None if report.failure is None else failed)
