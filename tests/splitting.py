"""Runs a plan in one process: a Session and a thread for each worker, and NumPy for collectives."""

import collections
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow.compat.v1 as tf

from graphsync import compat
from graphsync.auto import loading
from graphsync.partition.plan import Plan
from graphsync.partition.roles import VARIABLES
from graphsync.partition.step import Step
from graphsync.partition.writer import STEP_ID

_COMBINE = {
    "sum": lambda parts: np.sum(parts, 0, parts[0].dtype),
    "max": lambda parts: np.max(parts, 0),
    "min": lambda parts: np.min(parts, 0),
    "gather": np.concatenate,
}
_numbers = itertools.count()


def new_session(graph, optimizes):
    config = tf.ConfigProto(intra_op_parallelism_threads=1, operation_timeout_in_ms=20000)
    config.graph_options.rewrite_options.disable_meta_optimizer = not optimizes
    config.graph_options.optimizer_options.opt_level = 0 if optimizes else -1
    return tf.Session(graph=graph, config=config)


class Split:
    """One kind of step of the default graph, whose variables it initialises."""

    def __init__(self, fetches, feeds, size, targets=(), optimizes=False):
        flags = {t.name: v for t, v in feeds.items() if isinstance(v, bool)}
        self.size, self.step = size, Step(fetches, targets, list(feeds), flags)
        self.plan = plan = Plan(self.step, self._arrays(feeds), f"plan_{next(_numbers)}/")
        self._given, self._lock = collections.defaultdict(dict), threading.Lock()
        graphs = [tf.get_default_graph(), *(tf.Graph() for _ in range(1, size))]
        self.sessions = [new_session(graph, optimizes) for graph in graphs]
        self.sessions[0].run([v.initializer for v in tf.global_variables() + tf.local_variables()])
        self.variables = list(map(loading.Variables, self.sessions))
        self.names = [node.name for node in plan.variables]
        self._enqueues = {}
        self.callables = list(map(self._load, range(size)))
        for copies in self.variables[1:]:
            copies.assign(self.names, list(map(np.array, self.variables[0].read(self.names))))

    @staticmethod
    def _arrays(feeds):
        return {t.name: np.asarray(value, t.dtype.as_numpy_dtype) for t, value in feeds.items()}

    def _load(self, rank):
        plan, sess = self.plan, self.sessions[rank]
        graph_def, shared = plan.graph_def(rank == 0), plan.shared_nodes()
        graph_def.node.extend(shared if rank else [])
        self.variables[rank].add(graph_def, [node for node in shared if node.op in VARIABLES])
        callbacks = {plan.gate: lambda: None}
        for name, node in plan.draws.items() if rank == 0 else ():
            feeds, fetches = ([t.name for t in each] for each in (node.op.inputs, node.op.outputs))
            draw = loading.make_callable(sess, feeds, fetches, pool=-1)
            callbacks[name] = lambda *given, draw=draw: draw(*map(np.asarray, given))
        value = np.float64([0]).reshape(())
        loading.add_node(
            graph_def, plan.prefix + STEP_ID, "Const", [], dtype=tf.float64, value=value
        )
        for number, wanted in enumerate(plan.collectives):
            callbacks[self._add_collective(graph_def, number, wanted)] = functools.partial(
                self._post, number, rank
            )
        for node in graph_def.node:
            if node.op == "PyFunc" and node.name in callbacks:
                node.attr["token"].s = compat.register_callback(self, callbacks[node.name]).encode()
        compat.extend_session(sess, graph_def)
        fetches = [] if rank else plan.fetches
        return loading.make_callable(sess, plan.placeholders(rank == 0), fetches, plan.targets)

    def _add_collective(self, graph_def, number, wanted):
        """A PyFunc hands the values in. The results come by a queue, as no op may block."""
        name, dtypes = self._name(number), list(map(tf.as_dtype, wanted.dtypes))
        add = functools.partial(loading.add_node, graph_def)
        add(name, "PyFunc", wanted.inputs, Tin=dtypes, Tout=[])
        for end, waits in [("in", []), ("out", ["^" + name])]:
            add(f"{name}/{end}", "FIFOQueueV2", waits, component_types=dtypes, shared_name=name)
        add(f"{name}/results", "QueueDequeueV2", [f"{name}/out"], component_types=dtypes)
        values = [f"{name}/value_{port}" for port in range(len(dtypes))]
        for port, (output, dtype) in enumerate(zip(wanted.outputs, dtypes)):
            add(output, "Identity", [f"{name}/results:{port}"], T=dtype)
            add(values[port], "Placeholder", [], dtype=dtype)
        add(f"{name}/enqueue", "QueueEnqueueV2", [f"{name}/in", *values], Tcomponents=dtypes)
        return name

    def _name(self, number):
        return f"{self.plan.prefix}collective_{number}"

    def _post(self, number, rank, *values):
        with self._lock:
            self._given[number][rank] = list(map(np.array, values))
            if len(self._given[number]) < self.size:
                return
            given, name = self._given.pop(number), self._name(number)
            combine = _COMBINE[self.plan.collectives[number].op]
            results = [np.asarray(combine(each)) for each in zip(*map(given.get, range(self.size)))]
            if number not in self._enqueues:
                feeds = [f"{name}/value_{port}" for port in range(len(results))]
                self._enqueues[number] = [
                    loading.make_callable(sess, feeds, (), [f"{name}/enqueue"], pool=-1)
                    for sess in self.sessions
                ]
        for enqueue in self._enqueues[number]:
            enqueue(*map(np.array, results))

    def run(self, feeds, each=lambda call, values: call(*values)):
        inputs = self._arrays(feeds)
        rows = self.plan.rows_in(inputs)
        assert rows is not None and rows >= self.size, rows

        def run_part(rank):
            return each(self.callables[rank], self.plan.values_for(inputs, rows, rank, self.size))

        with ThreadPoolExecutor(self.size) as threads:
            return list(threads.map(run_part, range(self.size)))[0]

    def split_types(self):
        return {
            node.type
            for node in self.step.order
            if any(layout.is_split for layout in [*node.choice.inputs, *node.choice.outputs])
        }


def compare(fetches, batches, size, targets=(), optimizes=False, tolerance=2e-4):
    """Each batch is a feed_dict. Returns the `Split`, which has made one plan for all."""
    split = Split(fetches, batches[0], size, targets, optimizes)
    with new_session(tf.get_default_graph(), optimizes) as whole:
        whole.run([v.initializer for v in tf.global_variables() + tf.local_variables()])
        copies = loading.Variables(whole)
        graph_def = tf.GraphDef()
        copies.add(graph_def, [node.op.node_def for node in split.plan.variables])
        compat.extend_session(whole, graph_def)
        copies.assign(split.names, list(map(np.array, split.variables[0].read(split.names))))
        for feeds in batches:
            wanted = whole.run([fetches, list(targets)], feeds)[0] + copies.read(split.names)
            found = split.run(feeds) + split.variables[0].read(split.names)
            for label, ours, theirs in zip([*fetches, *split.names], found, wanted):
                assert np.shape(ours) == np.shape(theirs), (label, np.shape(ours), np.shape(theirs))
                np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=str(label))
    for others in split.variables[1:]:
        for ours, theirs in zip(others.read(split.names), split.variables[0].read(split.names)):
            np.testing.assert_array_equal(ours, theirs)
    return split
