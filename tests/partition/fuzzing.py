"""Compares --auto with plain TensorFlow on random graphs.

cd tests && python -m partition.fuzzing FIRST_SEED COUNT [cut]

With `cut`, each step is cut into segments and parts at random, as if it did not fit in memory.
"""

import collections
import contextlib
import gc
import multiprocessing
import random
import sys
import warnings
import zlib

import numpy as np
import support  # noqa: F401  It turns eager execution off.
import tensorflow.compat.v1 as tf

from graphsync.partition import candidates
from partition import cutting, random_graphs, splitting

SPLIT, FAILED = "agree, and were split", "differ, or fail when split"
UNUSABLE = "are refused by TensorFlow itself"
_TOLERANCE, _LONGEST_SECS = 2e-3, 90


class Unusable(Exception):
    """TensorFlow itself cannot build or run this graph."""


def _overriding(seed):
    """In place of the cost, it now and then takes any candidate at all."""

    def override(node, facts, present):
        choices = random.Random(seed ^ zlib.crc32(node.name.encode()))
        factors = [layout.factor for layout in present if hasattr(layout, "factor")]
        if not factors or choices.random() < 0.7:
            return None
        return choices.choice(
            [candidates.whole(facts), *candidates.every(facts, present, factors[0])]
        )

    return override


def _options(seed, graph, compares):
    choices = random.Random(-seed)
    place = choices.randrange(6)
    return {
        "compares": choices.random() < 0.1 if compares is None else compares,
        "optimizes": choices.random() < (0.5 if "call" in graph.features else 0.05),
        "shards": choices.random() < 0.3,
        "guess": choices.choice(
            [None, lambda g: g[:1], lambda g: g[:1], lambda g: (g * 6)[place:][:1]]
        ),
        "override": _overriding(seed) if choices.random() < 0.25 else None,
        "least_skipping_draw": choices.choice([1, 1, None]),
    }


def _observe(graph, values, run_alone, run):
    """For each run: its fetches, the variables afterwards, and what Python has been given."""
    run_alone([], None, splitting.initializers())
    for number, each in enumerate(graph.runs):
        graph.calls.clear()
        fetched = (run_alone if each.is_alone else run)(each.fetches, each.feeds, each.targets)
        logged = [array for _, array in sorted(graph.calls, key=lambda call: call[0])]
        is_read = number % 2 == 1 or each is graph.runs[-1]  # Otherwise shares would never last.
        yield [*map(np.array, fetched + (run_alone(values, None, []) if is_read else [])), *logged]


def check(seed, compares=None, on_planning=lambda: None, is_cut=False):
    """Raises an AssertionError if they differ. Returns the graph and the `Job`."""
    with tf.Graph().as_default(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            graph = random_graphs.Graph(seed)
        except (ValueError, LookupError, TypeError, AssertionError, AttributeError) as error:
            raise Unusable(repr(error)) from error
        values = list(map(tf.convert_to_tensor, tf.global_variables()))
        options = _options(seed, graph, compares)
        with contextlib.closing(tf.Session(config=splitting.config(options["optimizes"]))) as plain:

            def run_plain(fetches, feeds, targets):
                return plain.run([fetches, targets], feeds)[0]

            try:
                wanted = list(_observe(graph, values, run_plain, run_plain))
            except tf.errors.OpError as error:
                raise Unusable(error.message) from error
        on_planning()
        workers = graph.workers
        if is_cut:
            workers = random.Random(seed).choice([1, 1, 2, 2, 3])
            options["cuts"] = cutting.at_random(seed, options["compares"])
        sizes = cutting.even_small_tensors() if is_cut else contextlib.nullcontext()
        with sizes, splitting.Job(workers, **options) as job:
            for number, found in enumerate(_observe(graph, values, job.run_alone, job.run)):
                assert len(found) == len(wanted[number]), (
                    f"run {number} has called Python otherwise"
                )
                labels = [f"run {number}, result {place}" for place in range(len(found))]
                splitting.assert_close(labels, found, wanted[number], _TOLERANCE)
            assert not job.faults, job.faults
            job.assert_copies_are_equal()
    return graph, job


def outcomes(seed, on_planning=lambda: None, is_cut=False):
    """What there is to count about one graph. It prints a difference."""
    try:
        _, job = check(seed, on_planning=on_planning, is_cut=is_cut)
    except Unusable:
        return [UNUSABLE]
    except tf.errors.ResourceExhaustedError as error:
        return [f"are refused, as {error.message.splitlines()[0].partition(', as ')[2]}"]
    except Exception as error:
        print(f"seed {seed}: {type(error).__name__} {str(error)[:400]!r}", flush=True)
        return [FAILED]
    reasons = {f"  with a whole run, as {reason.partition(' (')[0]}" for reason in job.reasons}
    reasons.update(cutting.features(job))
    return [SPLIT if job.split_runs else "agree, and were not split", *reasons]


def _report(seeds, pipe, is_cut):
    for seed in seeds:
        pipe.send(outcomes(seed, lambda: pipe.send(None), is_cut))


def main(first, count, is_cut):
    """The graphs run in forked processes, as some crash a plain Session."""
    counts, end = collections.Counter(), first + count
    gc.freeze()  # Or each collection would visit all of TensorFlow's modules.
    while first < end:
        last, is_planning = min(end, first + 250), False
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.Process(target=_report, args=(range(first, last), theirs, is_cut))
        child.start()
        theirs.close()
        with contextlib.suppress(EOFError):
            while ours.poll(_LONGEST_SECS):
                found = ours.recv()
                is_planning = found is None
                if found is not None:
                    counts.update(found)
                    first += 1
        child.kill()
        child.join()
        if first < last:
            print(
                f"seed {first}: a crash or a hang, {'split' if is_planning else 'plain'}",
                flush=True,
            )
            counts[FAILED if is_planning else UNUSABLE] += 1
            first += 1
    for what, number in counts.most_common():
        print(number, what)
    return 1 if counts[FAILED] else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] == ["cut"]))
