"""Makes a random graph from a seed, with a sequence of runs for it. It knows nothing of graphsync.

A plain Session gives one result for each run: no two ops race.
"""

import collections
import contextlib
import random

import numpy as np
import tensorflow.compat.v1 as tf

from partition import op_cases

# Tensors whose `dims` are equal have the same shape in every run. `size` is about its elements.
Value = collections.namedtuple("Value", "tensor dims size")
Run = collections.namedtuple("Run", "fetches targets feeds is_alone")
_LARGEST = 1500
_CASE_NAMES = sorted(op_cases.CASES)


@contextlib.contextmanager
def control_flow(is_v2):
    if is_v2:
        tf.enable_control_flow_v2()
    try:
        yield
    finally:
        tf.disable_control_flow_v2()


def new():
    """A length that is not known to equal any other."""
    return object()


def replaced(dims, axis, *entries):
    return (*dims[:axis], *entries, *dims[axis + 1 :])


class Graph:
    """It is built in the default graph."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.RandomState(seed)
        self.workers = self.random.choice([2, 2, 3, 4])
        self.is_v2 = self.random.random() < 0.4
        self.fixed_rows = self.random.choice([None, None, None, 4, self.workers + 1])
        self.calls = []  # What its Python functions have been given.
        self.features = set()
        self.values, self.updates, self.makers = [], [], {}
        self._depth, self._seeds = 0, iter(range(1, 10**6))
        with control_flow(self.is_v2):
            self._add_inputs()
            for _ in range(self.random.randint(1, 4)):
                self.values.append(self.step(self.random.choice(self.values[-3:])))
            self.runs = self._add_runs()

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    # Inputs.

    def placeholder(self, dtype, dims, make):
        static = {"rows": self.fixed_rows}
        shape = [size if isinstance(size, int) else static.get(size) for size in dims]
        tensor = tf.placeholder(dtype, shape)
        self.makers[tensor] = lambda sizes: make([sizes.get(size, size) for size in dims])
        return tensor

    def floats(self, *dims):
        tensor = self.placeholder(tf.float32, dims, lambda shape: self.numbers.normal(size=shape))
        return Value(tensor, dims, 6 * 4 ** (len(dims) - 1))

    def variable(self, *shape, trainable=True, **options):
        value = self.numbers.uniform(0.5, 1.5, shape).astype(np.float32)
        options.setdefault("use_resource", self.is_v2 or self.chance(0.5))
        return tf.Variable(value, trainable=trainable, **options)

    def _add_inputs(self):
        self.flag = self.placeholder(tf.bool, [], lambda _: self.chance(0.5))
        self.level = self.placeholder(tf.float32, [], lambda _: self.pick(-1.0, 1.0))
        self.turns = self.placeholder(tf.int32, [], lambda _: self.pick(1, 2, 2, 3, 3, 0))
        self.scale = self.variable()
        self.uses_datasets = self.chance(0.1) and not self.fixed_rows
        dims = self.pick(
            ("rows", 4), ("rows", 4), ("rows", "time", 2), ("time", "rows", 2), ("rows", "time")
        )
        first = self._from_datasets() if self.uses_datasets else self.floats(*dims)
        if self.chance(0.3):  # Its length is that of the rows or the time only by chance.
            self.values.append(self.floats(*self.pick(("other", 4), ("rows", "other"))))
        if self.chance(0.3) and not self.uses_datasets:
            self.values.append(self.floats(*dims))
        self.values.append(first._replace(tensor=first.tensor * self.scale))

    def _from_datasets(self):
        def iterator():
            data = self.numbers.normal(size=(13, 4)).astype(np.float32)
            dataset = tf.data.Dataset.from_tensor_slices(data).batch(self.pick(4, 5, 6)).repeat()
            options = tf.data.Options()
            options.experimental_optimization.apply_default_optimizations = False
            return tf.data.make_one_shot_iterator(dataset.with_options(options))

        first, second, way = iterator(), iterator(), self.pick("one", "inside", "outside")
        self.features.add(f"input {way}")
        if way == "one":
            return Value(first.get_next(), (new(), 4), 24)
        predicate = self.pick(self.flag, self.level > 0, None)
        if predicate is None:
            predicate = tf.identity(tf.Variable(self.chance(0.5), trainable=False))
        branches = [first.get_next, second.get_next]
        if way == "outside":
            branches = [lambda batch=batch: batch for batch in [each() for each in branches]]
        return Value(tf.cond(predicate, *branches), (new(), 4), 24)

    # Steps. Each makes a value of another.

    def step(self, x):
        if x.size > _LARGEST or len(x.dims) > 4:
            return self.reduce(x)
        moves = [self.elementwise, self.statistic, self.draw]
        if x.dims:
            moves += [
                self.reduce,
                self.transpose,
                self.reshape,
                self.join,
                self.cut,
                self.product,
            ] * 2
        if self._depth < 2:
            moves += [self.cond, self.loop] * (2 - self._depth) + [self.call]
        if self._depth == 0:
            moves += [self.state] * 2
            if x.dims:
                moves += [self.op_case] * 4 + [self.array, self.scan, self.cut_to_rows]
        move = self.random.choice(moves)
        self.features.add(move.__name__)
        return move(x)

    def alike(self, x):
        return self.random.choice([x, *(each for each in self.values if each.dims == x.dims)])

    def axis(self, x):
        return self.pick(0, self.random.randrange(len(x.dims)))

    @staticmethod
    def mean(tensor, axis=None, keepdims=False):
        """Near enough to one, and no NaN for an empty tensor."""
        return tf.reduce_sum(tensor, axis, keepdims) * (0.05 if axis is None else 0.2)

    def elementwise(self, x):
        t, other = x.tensor, self.alike(x).tensor
        options = [lambda: tf.sin(t), lambda: tf.tanh(t * other), lambda: t + other * self.scale]
        if x.dims:
            axis, rank = self.axis(x), len(x.dims)
            places = lambda: tf.cast(tf.range(tf.shape(t)[axis]), tf.float32)  # noqa: E731
            options += [
                lambda: t + tf.sin(places())[(slice(None), *[None] * (rank - axis - 1))],
                lambda: tf.cumsum(t, axis) * 0.3,
                lambda: t / tf.cast(tf.shape(t)[axis] + 1, tf.float32),
            ]
        return x._replace(tensor=self.random.choice(options)())

    def statistic(self, x):
        if x.dims and self.chance(0.7):
            return x._replace(tensor=x.tensor - self.mean(tf.sin(x.tensor), self.axis(x), True))
        return x._replace(
            tensor=x.tensor * tf.cos(self.mean(self.random.choice(self.values).tensor))
        )

    def draw(self, x):
        t, seed = x.tensor, next(self._seeds)
        function = self.pick(tf.random_uniform, tf.random_normal, tf.truncated_normal, None)
        if function is None:
            return x._replace(tensor=tf.nn.dropout(t, rate=0.25, seed=seed))
        return x._replace(tensor=t + function(tf.shape(t), seed=seed))

    def reduce(self, x):
        if not x.dims:
            return x
        axis, keeps = self.random.randrange(len(x.dims)), self.chance(0.3) and len(x.dims) < 4
        dims = replaced(x.dims, axis, 1) if keeps else replaced(x.dims, axis)
        is_filled = isinstance(x.dims[axis], int) or x.dims[axis] in ("rows", "time")
        function = tf.reduce_mean if is_filled and self.chance(0.6) else self.mean
        return Value(function(x.tensor, axis, keeps), dims, max(1, x.size // 4))

    def transpose(self, x):
        order = self.random.sample(range(len(x.dims)), len(x.dims))
        return Value(tf.transpose(x.tensor, order), tuple(x.dims[a] for a in order), x.size)

    def reshape(self, x):
        t, rank = x.tensor, len(x.dims)
        shape, axis = tf.shape(t), self.random.randrange(rank)
        way = self.pick("merge", "merge", "flat", "there and back", "expand")
        if way == "merge" and axis + 1 < rank:
            lengths = tf.unstack(shape, rank)
            merged = [*lengths[:axis], lengths[axis] * lengths[axis + 1], *lengths[axis + 2 :]]
            dims = (*x.dims[:axis], ("times", *x.dims[axis : axis + 2]), *x.dims[axis + 2 :])
            return Value(tf.reshape(t, merged), dims, x.size)
        if way == "expand":
            return Value(tf.expand_dims(t, axis), (*x.dims[:axis], 1, *x.dims[axis:]), x.size)
        flat = tf.cos(tf.reshape(t, [-1]))
        if way == "flat":
            return Value(flat, (("times", *x.dims),), x.size)
        return x._replace(tensor=tf.reshape(flat, shape))

    def join(self, x, axis=None):
        axis = self.axis(x) if axis is None else axis
        if self.chance(0.5):
            result = tf.concat([x.tensor, self.alike(x).tensor * 1.1], axis)
        else:
            result = tf.tile(x.tensor, [2 if a == axis else 1 for a in range(len(x.dims))])
        return Value(result, replaced(x.dims, axis, ("twice", x.dims[axis])), 2 * x.size)

    def cut(self, x, axis=None):
        axis = self.axis(x) if axis is None else axis
        length = tf.shape(x.tensor)[axis]
        part = self.pick(
            slice(1, None),
            slice(None, -1),
            slice(None, None, 2),
            slice(None, length // 2),
            slice(length // 2, None),
        )
        return Value(
            x.tensor[(slice(None),) * axis + (part,)], replaced(x.dims, axis, new()), x.size
        )

    def cut_to_rows(self, x):
        given = self.random.choice([each for each in self.values if each.dims])
        return Value(x.tensor[: tf.shape(given.tensor)[0]], replaced(x.dims, 0, new()), x.size)

    def product(self, x):
        t, last = x.tensor, x.dims[-1]
        if len(x.dims) == 2 and (self.chance(0.3) or not isinstance(last, int)):
            if self.chance(0.5):
                return Value(tf.tanh(tf.matmul(t, t, True) * 0.2), (last, last), x.size)
            return Value(tf.tanh(tf.matmul(t, t, False, True) * 0.2), x.dims[:1] * 2, 2 * x.size)
        if not isinstance(last, int):
            return self.elementwise(x)
        kernel = op_cases.numbers(last, 4) * self.scale
        result = tf.matmul(t, kernel) if len(x.dims) == 2 else tf.tensordot(t, kernel, 1)
        return Value(tf.tanh(result), (*x.dims[:-1], 4), x.size)

    def op_case(self, x):
        """A case needs a few rows, which only the inputs are sure to have."""
        x = self.random.choice([each for each in self.values if "rows" in each.dims] or [None])
        if x is None:
            return self.values[-1]
        name = self.random.choice(_CASE_NAMES)
        self.features.add(f"case {name}")
        others = [axis for axis in range(len(x.dims)) if axis != x.dims.index("rows")]
        each = self.mean(x.tensor, others)[:, None, None]
        given = 0.5 + 0.4 * tf.sin(each + 3 * op_cases.numbers(4, 4))
        given.set_shape([self.fixed_rows, 4, 4])
        found = tf.nest.flatten(op_cases.CASES[name](given))
        result = self.random.choice([t for t in found if t.shape.ndims is not None] or [given])
        dims = tuple(new() for _ in range(result.shape.ndims))
        return Value(tf.tanh(tf.cast(result, tf.float32) * 0.3), dims, 4 ** len(dims))

    # Control flow.

    @contextlib.contextmanager
    def inside(self):
        self._depth += 1
        yield
        self._depth -= 1

    def keeping_rank(self, x):
        """Inside a cond or a loop. Its lengths may change."""
        with self.inside():
            if x.dims and self.chance(0.45):
                return self.pick(self.join, self.join, self.cut, self.transpose)(x)
            moves = [self.elementwise, self.statistic, self.draw]
            if self._depth < 2:
                moves += [self.cond, self.loop]
            return self.random.choice(moves)(x)

    def predicate(self, x):
        way = self.pick("flag", "level", "level", "data", "rows")
        self.features.add(f"predicate {way}")
        if way == "data":
            return self.mean(x.tensor) * 0.01 + self.level > 0
        if way == "rows":
            return tf.equal(tf.size(x.tensor) % 3, 0)
        return self.flag if way == "flag" else self.level > 0

    def cond(self, x):
        found = []

        def branch():
            found.append(self.keeping_rank(x))
            return tf.reshape(found[-1].tensor, [-1]) if is_flat else found[-1].tensor

        is_flat = self._depth == 0 and self.chance(0.15)
        if self.is_v2 and self._depth == 0 and self.chance(0.2):
            result = tf.switch_case(self.turns, [branch] * 3)
        else:
            result = tf.cond(self.predicate(x), branch, branch)
        dims = [a[0] if len(set(a)) == 1 else new() for a in zip(*(each.dims for each in found))]
        dims = [new()] if is_flat else dims
        result.set_shape([None] * len(dims))
        return Value(result, tuple(dims), max(each.size for each in found))

    def loop(self, x):
        grows = bool(x.dims) and self.chance(0.4)
        axis = self.axis(x) if grows else None
        dims = replaced(x.dims, axis, new()) if grows else x.dims

        def body(turn, t):
            if grows:
                how = self.pick(
                    lambda: tf.concat([t, x.tensor * tf.cast(turn, tf.float32)], axis),
                    lambda: self.join(Value(t, dims, 0), axis).tensor,
                )
                return turn + 1, tf.sin(how())
            result = self.keeping_rank(x._replace(tensor=t))
            if result.dims != x.dims:
                return turn + 1, t * tf.cos(self.mean(result.tensor))
            return turn + 1, tf.reshape(result.tensor, tf.shape(t))

        def goes_on(turn, t):
            return (turn < self.turns) & (self.mean(t) < 1e6) if looks else turn < self.turns

        looks, shapes = self.chance(0.2), (tf.TensorShape([]), tf.TensorShape([None] * len(dims)))
        start = tf.zeros_like(x.tensor) if self.chance(0.2) else x.tensor
        result = tf.while_loop(goes_on, body, (0, start), shapes, parallel_iterations=1)[1]
        return Value(result, dims, x.size * (8 if grows else 1))

    def call(self, x):
        if not self.is_v2 or self._depth:
            return self.elementwise(x)
        found = []

        def function(t):
            found.append(self.keeping_rank(x._replace(tensor=t)))
            return found[-1].tensor

        result = tf.function(function, autograph=False)(x.tensor)
        result.set_shape([None] * len(found[0].dims))
        return found[0]._replace(tensor=result)

    def array(self, x):
        second = self.pick(self.elementwise, self.join, self.cut)(x)
        array = tf.TensorArray(tf.float32, 2, infer_shape=False, clear_after_read=False)
        array = array.write(0, x.tensor).write(1, second.tensor)
        if second.dims == x.dims and self.chance(0.5):
            result, dims = array.stack(), (2, *x.dims)
        elif self.chance(0.2):
            result, dims = array.concat(), replaced(x.dims, 0, new())
            if second.dims[1:] != x.dims[1:]:
                return second
        else:
            result = array.read(self.turns % 2)
            dims = tuple(a if a == b else new() for a, b in zip(x.dims, second.dims))
        result.set_shape([None] * len(dims))
        return Value(result, dims, 2 * x.size)

    def scan(self, x):
        """Over an axis that is never empty."""
        if not (isinstance(x.dims[0], int) or x.dims[0] == "rows"):
            x = Value(tf.stack([x.tensor, tf.sin(x.tensor)]), (2, *x.dims), 2 * x.size)

        def turn(state, element):
            mixed = Value(tf.tanh(state * self.scale + element), x.dims[1:], x.size)
            with self.inside(), self.inside():
                result = self.pick(self.elementwise, self.statistic, self.draw)(mixed).tensor
            return tf.reshape(result, tf.shape(state))

        start = tf.zeros(tf.shape(x.tensor)[1:])
        result = tf.scan(turn, x.tensor, start, parallel_iterations=1, infer_shape=False)
        result.set_shape([None] * len(x.dims))
        return x._replace(tensor=result)

    # State.

    def state(self, x):
        way = self.pick(
            "after",
            "unused",
            "in a branch",
            "in a loop",
            "read back",
            "python",
            "assert",
            "draw unused",
        )
        self.features.add(f"state {way}")
        t, total = (
            x.tensor,
            self.variable(trainable=False, **({"use_resource": True} if way != "after" else {})),
        )
        add = lambda: total.assign_add(self.mean(tf.stop_gradient(t)))  # noqa: E731

        def after(op):
            with tf.control_dependencies([op]):
                return tf.identity(t)

        if way == "after":
            result = after(add())
        elif way in ("unused", "draw unused"):  # TensorFlow runs it, whichever branch is taken.
            tracked = after(add()) if way == "unused" else self.draw(x).tensor
            result = tf.cond(self.pick(self.flag, self.level > 0), lambda: tracked, lambda: 2 * t)
        elif way == "in a branch":
            result = tf.cond(self.predicate(x), lambda: after(add()), lambda: -t)
        elif way == "in a loop":

            def body(turn):
                with tf.control_dependencies(
                    [total.assign_add(self.mean(t) * tf.cast(turn, tf.float32))]
                ):
                    return turn + 1

            options = {"parallel_iterations": 1, "back_prop": False}
            result = after(tf.while_loop(lambda turn: turn < self.turns, body, [0], **options))
        elif way == "read back":
            with tf.control_dependencies([add()]):
                result = t * tf.cos(total.read_value())
        elif way == "python":
            number = len(self.values)
            logged = tf.py_func(
                lambda a: self.calls.append((number, a.copy())) or a * 2, [t], tf.float32
            )
            logged.set_shape(t.shape)
            result = t + logged
        else:
            result = after(tf.Assert(tf.reduce_all(t < 1e6), [t]))
        result.set_shape([None] * len(x.dims))
        return x._replace(tensor=result)

    # Runs.

    def _training(self, loss, fetches):
        weights = tf.trainable_variables()
        pairs = [pair for pair in zip(tf.gradients(loss, weights), weights) if pair[0] is not None]
        if not pairs:
            return []
        optimizer = self.pick(tf.train.GradientDescentOptimizer, tf.train.AdagradOptimizer)(0.01)
        gradients = [getattr(gradient, "values", gradient) for gradient, _ in pairs]
        with tf.control_dependencies([loss, *fetches, *gradients]):
            return [optimizer.apply_gradients(pairs)]

    def _add_runs(self):
        last, other = self.values[-1].tensor, self.random.choice(self.values[-3:]).tensor
        loss = self.pick(tf.reduce_sum, tf.nn.l2_loss)(tf.sin(last))
        if self.chance(0.3):
            loss += tf.reduce_sum(other)
        fetches = [loss * self.scale, last * 1]
        kinds = [(fetches, self._training(loss, fetches) if self.chance(0.6) else [])]
        if self.chance(0.3):
            kinds.append(([other * 1], []))
        runs = []
        for number in range(self.random.randint(2, 4)):
            rows = self.fixed_rows or self.workers + self.pick(0, 1, 1, 2, 3, 4, -1)
            rows = max(2, rows)
            time = self.pick(rows, 3, 4, 1) if number else self.pick(rows, 3)
            sizes = {
                "rows": rows,
                "time": time,
                "other": self.pick(rows, time, 2, 0 if number else 2),
            }
            feeds = {tensor: make(sizes) for tensor, make in self.makers.items()}
            runs.append(Run(*self.random.choice(kinds), feeds, is_alone=self.chance(0.12)))
        return runs
