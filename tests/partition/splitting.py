"""Runs --auto in one process. All workers' nodes lie in one Session, and plain ops join them."""

import contextlib
import functools
from unittest import mock

import numpy as np
import support
import tensorflow.compat.v1 as tf

from graphsync import compat
from graphsync.analysis.ancestry import VARIABLES
from graphsync.auto import loading
from graphsync.auto.holding import Holding
from graphsync.auto.kept import Kept
from graphsync.auto.kinds import StepKind
from graphsync.auto.policy import Budget, Policy
from graphsync.auto.records import Record
from graphsync.auto.room import Reading
from graphsync.auto.running import Run, Way, Wishes, find_kernels
from graphsync.auto.sessions import SessionState
from graphsync.auto.shares import OwnShares
from graphsync.auto.watching import Verdict
from graphsync.auto.workers import Workers
from graphsync.ops.lowering import extension
from graphsync.partition import plan as planning
from graphsync.partition.inference import assumptions
from graphsync.partition.lowering.lowered import graph_def_of, shared_nodes, shared_proto
from graphsync.partition.lowering.writer import STEP_ID, Writer
from graphsync.partition.memory import footprint
from graphsync.partition.rules.worker import Ref
from graphsync.partition.step.step import Request

_REDUCE = {"sum": "Sum", "max": "Max", "min": "Min", "product": "Prod"}


def config(optimizes):
    """Grappler takes most of the time of a small graph."""
    result = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=2)
    result.operation_timeout_in_ms = 20000
    result.graph_options.rewrite_options.disable_meta_optimizer = not optimizes
    result.graph_options.optimizer_options.opt_level = 0 if optimizes else -1
    return result


def _of(rank, name):
    """An executor's name for a node or a tensor."""
    mark = "^" if name.startswith("^") else ""
    return f"{mark}worker_{rank}/{name[len(mark) :]}" if rank else name


class InOneSession(Workers):
    """The workers' loops share their frames, and so take their turns together."""

    def __init__(self, size, sess, _):
        super().__init__(size, sess)
        self._sess, self._kept = sess, [self.kept, *(Kept(sess) for _ in range(1, size))]
        self.variables = loading.Variables(sess)
        self._shares = [OwnShares(sess, _of(rank, "")) for rank in range(size)]
        self.loaded = []
        self._shared, self._callables = set(), {}

    def load(self, plans, graph_def, devices):
        theirs = graph_def_of(plans, is_chief=False)
        shared = [node for node in shared_nodes(plans) if node.name not in self._shared]
        theirs.node.extend(shared_proto(node, is_chief=False) for node in shared)
        self._shared.update(node.name for node in shared)
        for rank in range(1, self.size):
            first = len(graph_def.node)
            graph_def.node.extend(theirs.node)
            for node in graph_def.node[first:]:
                node.name, node.input[:] = _of(rank, node.name), [_of(rank, n) for n in node.input]
                if node.op == "LoopCond":  # A frame may have only one.
                    node.op, node.attr["T"].type = "Identity", tf.bool.as_datatype_enum
                elif node.op in VARIABLES and node.attr["shared_name"].s:
                    node.attr["shared_name"].s = _of(
                        rank, node.attr["shared_name"].s.decode()
                    ).encode()
            self.variables.add(graph_def, [n for n in graph_def.node[first:] if n.op in VARIABLES])
        for lowered in plans:
            self._add_collectives(lowered, graph_def)
        compat.extend_session(self._sess, graph_def)
        for lowered in plans:
            signatures = [lowered.signature(is_chief=rank == 0) for rank in range(self.size)]
            names = [
                [
                    _of(rank, name)
                    for rank, own in enumerate(signatures)
                    for name in getattr(own, field)
                ]
                for field in ("feeds", "fetches", "targets")
            ]
            self._callables[lowered.prefix] = (
                signatures,
                extension.make_callable(self._sess, *names),
            )
        self.loaded += plans

    def _add_collectives(self, lowered, graph_def):
        writer, ranks = Writer(lowered.prefix + "collectives/"), range(self.size)
        for rank in ranks:
            zero = writer.constant(0, tf.float64)
            writer.op("Identity", zero, name=_of(rank, lowered.prefix + STEP_ID))
        for wanted in lowered.collectives:
            dtypes = list(map(tf.as_dtype, wanted.dtypes))
            given = [
                Ref(_of(r, n), dtype) for n, dtype in zip(wanted.inputs, dtypes) for r in ranks
            ]
            given = writer.outputs("IdentityN", *given)  # None gets a result before all have come.
            zero = writer.op("Rank", writer.op("Size", given[0]))  # It lies in their loop.
            if wanted.op == "alltoall":
                self._exchange(writer, given[: self.size], given[self.size :], wanted.outputs)
                continue
            for place, output in enumerate(wanted.outputs):
                parts = given[place * self.size : (place + 1) * self.size]
                if wanted.op == "gather":
                    result = writer.op("ConcatV2", *parts, zero) if parts[1:] else parts[0]
                else:
                    how = _REDUCE.get(wanted.op, "Sum")
                    result = writer.op(how, writer.op("Pack", *parts), zero)
                results = [result] * self.size
                if wanted.op == "scatter":
                    results = self._scattered(writer, result)
                for rank in ranks:
                    writer.op("Identity", results[rank], name=_of(rank, output))
        for each in writer.graphs.values():
            graph_def.MergeFrom(each)

    def _scattered(self, writer, total):
        op, rows = writer.op, writer.op("GatherV2", writer.op("Shape", total), 0, 0)
        is_longer = op("Less", list(range(self.size)), op("FloorMod", rows, self.size))
        counts = op("Add", op("FloorDiv", rows, self.size), writer.cast(is_longer, tf.int32))
        return writer.outputs("SplitV", total, counts, 0, num_split=self.size)

    def _exchange(self, writer, rows, counts, outputs):
        sent = [writer.outputs("SplitV", *own, 0, num_split=self.size) for own in zip(rows, counts)]
        for rank, received in enumerate(zip(*sent)):
            writer.op("ConcatV2", *received, 0, name=_of(rank, outputs[0]))
            table = writer.op("Pack", *counts)
            writer.op("GatherV2", table, rank, 1, name=_of(rank, outputs[1]))

    def run(self, lowered, values, turn):
        signatures, call = self._callables[lowered.prefix]
        if lowered.crossing is None:
            return call(*(np.array(value) for own in values for value in own))
        workers = list(zip(signatures, self._kept))
        crossing = [kept.feeds(signature.crossing, turn) for signature, kept in workers]
        fetched = call(*(np.array(v) for own, more in zip(values, crossing) for v in own + more))
        results = fetched[len(signatures[0].crossing.keeps) : len(signatures[0].fetches)]
        for signature, kept in workers:
            kept.store(signature.crossing, turn, fetched)
            fetched = fetched[len(signature.fetches) :]
        return results

    def recover(self, error):
        return error, True

    def assign(self, names, values):
        copies = [_of(rank, name) for rank in range(1, self.size) for name in names]
        self.variables.assign(copies, list(map(np.array, values)) * (self.size - 1))

    def read(self, rank, names):
        return self.variables.read([_of(rank, name) for name in names])

    def add_shares(self, specs):
        for own in self._shares:
            own.add(specs)

    def order(self, orders):
        return [own.obey(order) for own, order in zip(self._shares, orders)]

    def close(self):
        """The Session's own end frees them."""


class _TrustingRun(Run):
    """The comparison would hide a fault of the planner's."""

    def _compared(self, planned):
        self._replicas.prepare(self._step.variables)
        watched = planned.plan.schedule.watched
        planned.trusted = {(predicate.name, way) for predicate in watched for way in (False, True)}
        planned.lowered = planned.plan.lower(trusted=planned.trusted)
        return self._split(planned)


class FixedLimit:
    """A step has so many bytes, whatever the process holds."""

    def __init__(self, nbytes, device=footprint.CPU):
        self.given, self.device = nbytes, device

    def read(self, sess, trims=False, absent=0):
        return Reading(self.device, self.given, 0, 1)

    def note_freed(self, nbytes):
        pass


def arrays(feeds):
    return {t.name: np.asarray(value, t.dtype.as_numpy_dtype) for t, value in feeds.items()}


class Job:
    """A Session on the default graph, whose runs are split over `size` workers."""

    def __init__(
        self,
        size,
        compares=False,
        optimizes=False,
        shards=False,
        guess=None,
        cuts=None,
        limit=None,
        holding=None,
        **options,
    ):
        """`guess` gives the only guess about the rows, from those that the planner would try.

        `cuts` makes a kind's `Watch`, and its runs are then cut as if they did not fit in memory.
        `holding` takes the place of the class that splits variables.
        """
        self._cuts, self._limit = cuts, limit or FixedLimit(1e15)
        self.sess = tf.Session(config=config(optimizes))
        self.state = SessionState(
            self.sess, config(optimizes), -1, functools.partial(InOneSession, size)
        )
        self.state.holding = (holding or Holding)(self.state, self._limit, size)
        self.kinds, self.plans, self.ways = [], [], []
        self._size, self._options, self._guess = size, planning.Options(**options), guess
        self._run_class = Run if compares else _TrustingRun
        self.wishes = Wishes(lambda: True, is_sharded=shards)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sess.close()

    def run_alone(self, fetches, feeds=None, targets=()):
        fetch_set, holding = self.state.fetch_set(fetches, targets), self.state.holding
        if self.state.streams.has_taken_over(fetch_set.reach.may_draw):
            return self.run(fetches, feeds, targets)
        if holding.has_new_variables(fetch_set):
            holding.place_new_variables()
        if holding.has_split(fetch_set):
            return holding.transfer(fetch_set, arrays(feeds or {}), "the test")
        self.state.catch_up(fetch_set)
        self.state.note_whole(fetch_set)
        return self.sess.run([fetches, targets], feeds)[0]

    def run(self, fetches, feeds=None, targets=()):
        feeds = feeds or {}
        inputs = arrays(feeds)
        flags = {n: bool(v) for n, v in inputs.items() if v.dtype == np.bool_ and not v.ndim}
        fetch_set, key = (
            self.state.fetch_set(fetches, targets),
            (frozenset(inputs), frozenset(flags.items())),
        )
        if key not in fetch_set.kinds:
            request = Request(self.sess.graph, fetches, targets, list(feeds), flags)
            record = Record(Policy(Budget(), self._size))
            fetch_set.kinds[key] = StepKind(self.sess, request, record, self._options)
            self.kinds.append(fetch_set.kinds[key])
        kind = fetch_set.kinds[key]
        step = kind.read()
        if step is None:
            self.ways.append(Way.WHOLE)
            return self.run_alone(fetches, feeds, targets)
        if self._cuts is not None:
            return self._run_cut(fetch_set, kind, step, inputs)
        return self._run_split(fetch_set, kind, step, inputs)

    def _run_cut(self, fetch_set, kind, step, inputs):
        kind.watch = kind.watch or self._cuts(self.state, fetch_set, kind, self._limit, self._size)
        self.state.catch_up(fetch_set.of_input(step))
        with self._guessing():
            results = kind.watch.run(Verdict.TOO_LARGE, kind.take_input(step, inputs), False)
        self.ways.append(Way.SPLIT)
        return results

    def _run_split(self, fetch_set, kind, step, inputs):
        if self.state.streams.lacks_kernels_for(step):
            self.ways.append(Way.WHOLE)
            self.state.catch_up(fetch_set)
            self.state.alone.add(fetch_set)
            return find_kernels(self.state, kind, step, inputs)
        self.state.catch_up(fetch_set.of_input(step))
        run = self._run_class(
            self.state, fetch_set, kind, step, kind.take_input(step, inputs), self.wishes
        )
        with self._guessing():
            results = run.results()
        self.ways.append(run.way)
        if run.way is not Way.WHOLE and not any(run.planned.plan is plan for plan in self.plans):
            self.plans.append(run.planned.plan)
        return results

    @contextlib.contextmanager
    def _guessing(self):
        if self._guess is None:
            yield
            return
        usual = assumptions.guesses
        with mock.patch.object(assumptions, "guesses", lambda *a: self._guess(list(usual(*a)))):
            with mock.patch.object(planning, "_LEAST_SHARE", 0):
                yield

    @property
    def split_runs(self):
        return sum(way is not Way.WHOLE for way in self.ways)

    @property
    def faults(self):
        return [kind.record.reason for kind in self.kinds if kind.record.has_fault]

    @property
    def reasons(self):
        return [kind.record.reason for kind in self.kinds if kind.record.reason]

    @property
    def lowered(self):
        return self.state.replicas.workers.loaded[-1]

    def split_types(self):
        chosen = [pair for plan in self.plans for pair in plan.assignment.items()]
        return {node.type for node, candidate in chosen if candidate.is_split}

    def assert_copies_are_equal(self):
        replicas = self.state.current_replicas()
        names = sorted(replicas.store.fresh - replicas.store.borrowed)
        for rank in range(1, self._size):
            for ours, theirs in zip(
                replicas.store.whole.read(names), replicas.workers.read(rank, names)
            ):
                np.testing.assert_array_equal(ours, theirs, "the workers' copies differ")


class Case(support.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(tf.Graph().as_default())

    def use_v2(self, v2=True):
        """As a script has it that only disables eager execution."""
        if v2:
            tf.enable_control_flow_v2()
            tf.enable_resource_variables()
            self.addCleanup(tf.disable_control_flow_v2)
            self.addCleanup(tf.disable_resource_variables)


def assert_close(labels, found, wanted, tolerance):
    for label, ours, theirs in zip(labels, found, wanted):
        assert np.shape(ours) == np.shape(theirs), (label, np.shape(ours), np.shape(theirs))
        if np.asarray(theirs).dtype.kind in "fc":
            finite = np.abs(theirs)[np.isfinite(theirs)]
            atol = tolerance * max(1, np.max(finite, initial=0))
            np.testing.assert_allclose(ours, theirs, 0, atol, err_msg=str(label))
        else:
            np.testing.assert_array_equal(ours, theirs, str(label))


def initializers():
    return [each.initializer for each in tf.global_variables() + tf.local_variables()]


def compare(fetches, batches, size, targets=(), tolerance=2e-4, **options):
    """Runs each feed_dict split, and in a plain Session. Returns the `Job`, which is closed."""
    variables = tf.global_variables() + tf.local_variables()
    values = list(map(tf.convert_to_tensor, variables))
    plain = tf.Session(config=config(options.get("optimizes", False)))
    with contextlib.closing(plain), Job(size, **options) as job:
        plain.run(initializers())
        job.run_alone([], None, initializers())
        for feeds in batches:
            wanted = plain.run([fetches, list(targets)], feeds)[0]
            assert_close(fetches, job.run(fetches, feeds, targets), wanted, tolerance)
            assert_close(variables, job.run_alone(values), plain.run(values), tolerance)
        assert not job.faults, job.faults
        job.assert_copies_are_equal()
    return job
