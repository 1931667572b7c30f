"""Compares what `graphsync plan` predicts for a script's first training step with a real run.

The peak is that of the whole process, on one worker. The bytes are a worker's, on average over two:
those of the arrays that it really receives, and all that crosses loopback when they talk through
TCP. Nothing else may use loopback meanwhile.
"""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import common
import wrapt

_GRAPHSYNC = [sys.executable, "-m", "graphsync"]
_MEASURED_RUN = 3  # The first two are compared, and send the variables.


def _count_received(received: list[float]) -> None:
    """Has the chief add to that list the bytes that one of two workers receives, on average."""
    from graphsync.auto.workers import GroupWorkers
    from graphsync.ops.allgather import Allgather
    from graphsync.ops.allreduce import Allreduce
    from graphsync.ops.reducescatter import Reducescatter

    def counting(share: float) -> Any:
        def execute(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
            results = original(*args, **kwargs)
            received.append(share * sum(result.nbytes for result in results))
            return results

        return execute

    def run(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        executors_feeds = args[1][1]
        received.append(sum(value.nbytes for value in executors_feeds) / 2)
        return original(*args, **kwargs)

    for collective, share in [(Allreduce, 1), (Reducescatter, 1), (Allgather, 0.5)]:
        wrapt.wrap_function_wrapper(collective, "execute", counting(share))
    wrapt.wrap_function_wrapper(GroupWorkers, "run", run)


def measure(script: str, *words: str) -> None:
    """Runs under --auto in place of the script, and ends the job after the measured step."""
    from graphsync.auto import answering
    from graphsync.auto.chief import Chief

    run, steps, received = Chief.run, [], []
    _count_received(received)

    def measured(chief: Chief, state: Any, fetch_set: Any, *rest: Any, **more: Any) -> Any:
        before = common.loopback_bytes()
        received.clear()
        results = run(chief, state, fetch_set, *rest, **more)
        if answering.trains(fetch_set):
            steps.append(fetch_set)
            if steps.count(fetch_set) == _MEASURED_RUN:
                sent, peak = common.loopback_bytes() - before, common.resident_mb("VmHWM")
                common.report(arrays=sum(received), loopback=sent / 2, peak=peak)
                sys.exit(0)
        return results

    Chief.run = measured
    sys.argv[:], sys.path[0] = [script, *words], os.path.dirname(script)
    runpy.run_path(script, run_name="__main__")


class Script:
    def __init__(self, path: Path, *words: str) -> None:
        """It gets a new folder as its last argument."""
        self._words = [str(path), *words]

    def predicted(self, workers: int, *flags: str) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            return common.predictions(workers, *flags, *self._words, folder)

    def measured(self, *flags: str, **env: str) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            words = [__file__, "--measure", *self._words, folder]
            return common.collect([*_GRAPHSYNC, "run", "--auto", *flags, *words], **env)[0]

    def ratios(self, limit: str | None = None) -> list[float | str]:
        alone, split = self.predicted(2)
        # The C library would move the arrays without Python's seeing them.
        moved = self.measured("-n=2", "--always-split", GRAPHSYNC_KERNEL="0", **common.over_tcp())
        found: list[float | str] = [
            f"{moved['arrays'] / 1e3:,.1f}",
            f"{moved['loopback'] / 1e3:,.1f}",
            split["wire_bytes"] / moved["arrays"],
            alone["peak_bytes"] / 2**20 / self.measured("-n=1")["peak"],
        ]
        if limit is None:
            return [*found, ""]
        (cut,) = self.predicted(1, limit)
        return [*found, cut["peak_bytes"] / 2**20 / self.measured("-n=1", limit)["peak"]]


def main() -> None:
    if sys.argv[1:2] == ["--measure"]:
        return measure(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="*", default=[], metavar="NAME=SIZE", help="of large_steps, with limits"
    )
    parser.add_argument("--scripts", nargs="*", default=[], type=Path, help="each takes a folder")
    args = parser.parse_args()
    rows = []
    for name, _, size in (each.partition("=") for each in args.models):
        script = Script(Path(__file__).with_name("fitting.py"), "--train", name, "plain")
        rows.append([name, *script.ratios(f"--memory={size}" if size else None)])
    for path in args.scripts:
        rows.append([path.stem, *Script(path.resolve()).ratios()])
    headings = ["Script", "kB of arrays", "kB on loopback"]
    headings += ["predicted / measured: arrays", "peak", "peak within a limit"]
    common.print_table(headings, rows)


if __name__ == "__main__":
    main()
