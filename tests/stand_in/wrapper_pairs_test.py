"""Every wrapper with every family of optimizer, in a Session, in `fit` and in an Estimator."""

import contextlib
import importlib
import itertools
import types
import unittest

import numpy as np
import support
import tensorflow
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
import graphsync.horovod as hvd
from graphsync import compat, testing
from graphsync.testing import multiprocess

X, Y = (np.random.RandomState(n).randn(8, n).astype(np.float32) for n in (3, 1))
HAS_GRAPH_KERAS = compat.VERSION <= (2, 15)
RATE, MOMENTUM, STEPS = 0.1, 0.9, 4


def wrapper(name):
    if name == "graphsync":
        return gs.DistributedOptimizer
    return importlib.import_module(f"graphsync.{name}").DistributedOptimizer


WRAPPERS = ["graphsync", "horovod", "horovod.keras"]
FAMILIES = {
    "tf.train": lambda: tf.train.MomentumOptimizer(RATE, MOMENTUM),
    "keras": lambda: tensorflow.keras.optimizers.SGD(RATE, MOMENTUM),
    "keras legacy": lambda: tensorflow.keras.optimizers.legacy.SGD(RATE, MOMENTUM),
}


def pairs(*families):
    return list(itertools.product(WRAPPERS, families))


def wanted_weights():
    weights, velocity = np.zeros((3, 1)), 0
    for _ in range(STEPS):
        velocity = MOMENTUM * velocity + 2 * X.T @ (X @ weights - Y) / len(X)
        weights -= RATE * velocity
    return weights


def train_op(optimizer, x, y):
    w = tf.get_variable("w", [3, 1], initializer=tf.zeros_initializer(), use_resource=True)
    loss, step = tf.reduce_mean(tf.square(x @ w - y)), tf.train.get_or_create_global_step()
    if isinstance(optimizer, tf.train.Optimizer):
        return w, optimizer.minimize(loss, step)
    optimizer.iterations = step
    return w, tf.group(optimizer.get_updates(loss, [w]))


# In a graph, the newer optimizers of Keras 2 do not run.
IN_GRAPHS = ["tf.train"]
if HAS_GRAPH_KERAS:
    IN_GRAPHS.append("keras legacy" if compat.VERSION >= (2, 11) else "keras")
IN_EAGER_FIT = ["keras"] if compat.VERSION >= (2, 0) else []


class PairsTest(support.TestCase):
    def wrapped(self, name, family):
        """None for a pair that is refused at once. Horovod refuses the same."""
        is_keras = family != "tf.train"
        if (name == "graphsync" and is_keras) or ("keras" in name and not is_keras):
            self.assertRaisesRegex(TypeError, "must be a", wrapper(name), FAMILIES[family]())
            return None
        return wrapper(name)(FAMILIES[family]())

    @parameterized.parameters(pairs(*IN_GRAPHS))
    @multiprocess()
    def test_in_a_session(self, name, family):
        optimizer = self.wrapped(name, family)
        if optimizer is not None:
            w, train = train_op(optimizer, *map(tf.constant, map(support.mine, (X, Y))))
            with gs.Session() as sess:
                gs.initialize(sess)
                for _ in range(STEPS):
                    sess.run(train)
                self.assertClose(sess.run(w), wanted_weights())

    @parameterized.parameters(
        [(*pair, False) for pair in pairs(*IN_GRAPHS) if HAS_GRAPH_KERAS]
        + [(*pair, True) for pair in pairs(*IN_EAGER_FIT) if not HAS_GRAPH_KERAS]
    )
    @multiprocess()
    def test_in_fit(self, name, family, is_eager):
        keras = tensorflow.keras if is_eager else tf.keras
        callbacks = importlib.import_module("graphsync.horovod.keras.callbacks")
        with support.eager_mode() if is_eager else contextlib.nullcontext():
            keras.backend.clear_session()
            optimizer = self.wrapped(name, family)
            if optimizer is not None:
                dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
                model = keras.Sequential([keras.Input((3,)), dense])
                model.compile(optimizer, "mse")
                used = [
                    callbacks.BroadcastGlobalVariablesCallback(0),
                    callbacks.MetricAverageCallback(),
                ]
                model.fit(*map(support.mine, (X, Y)), 4, STEPS, verbose=0, callbacks=used)
                self.assertClose(model.get_weights()[0], wanted_weights())

    @parameterized.parameters(pairs(*IN_GRAPHS))
    @unittest.skipUnless(support.has_estimator(), "needs Estimators")
    @multiprocess()
    def test_in_an_estimator(self, name, family):
        def model_fn(features, labels, mode):
            _, train = train_op(self.wrapped(name, family), features, labels)
            return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=train)

        if self.wrapped(name, family) is not None:
            estimator = tf.estimator.Estimator(model_fn, self.create_tempdir().full_path)
            hook = (
                gs.InitBarrierHook() if name == "graphsync" else hvd.BroadcastGlobalVariablesHook(0)
            )
            rows = lambda: tuple(map(tf.constant, map(support.mine, (X, Y))))  # noqa: E731
            estimator.train(rows, [hook], STEPS)
            self.assertClose(estimator.get_variable_value("w"), wanted_weights())


class SettingsTest(support.TestCase):
    @unittest.skipUnless(IN_EAGER_FIT, "needs Keras in eager mode")
    def test_the_momentum_is_corrected_when_the_rate_changes(self):
        keras = tensorflow.keras
        callbacks = importlib.import_module("graphsync.horovod.keras.callbacks")
        with support.eager_mode():
            weight, optimizer = tensorflow.Variable([0.0]), keras.optimizers.SGD(1.0, 0.5)
            schedule = callbacks.LearningRateScheduleCallback(1.0, 0.25)
            schedule.set_model(types.SimpleNamespace(optimizer=optimizer))
            for epoch in range(2):
                schedule.on_epoch_begin(epoch)
                schedule.on_batch_begin(0)
                optimizer.apply_gradients([(tf.ones([1]), weight)])
                schedule.on_batch_end(0)
            self.assertClose(weight.numpy(), [-1 - 0.25 * (0.5 + 1)])

    @unittest.skipIf(compat.VERSION < (2, 11), "it has no weight decay")
    def test_what_was_set_on_an_optimizer_holds_once_it_is_wrapped(self):
        keras = tensorflow.keras
        with support.eager_mode():
            for by_name, is_scaled in itertools.product((False, True), repeat=2):
                kernel, bias = (
                    getattr(keras, "Variable", tensorflow.Variable)(np.float32([1]), name=n)
                    for n in ("kernel", "bias")
                )
                optimizer = keras.optimizers.AdamW(0.5, weight_decay=1.0)
                optimizer.exclude_from_weight_decay(*((None, ["bias"]) if by_name else ([bias],)))
                if is_scaled:
                    optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
                wrapper("horovod.keras")(optimizer).apply_gradients(
                    [(tf.zeros([1]), kernel), (tf.zeros([1]), bias)]
                )
                self.assertEqual([kernel.numpy()[0], bias.numpy()[0]], [0.5, 1])

    def test_settings_that_a_config_lacks_are_kept_and_not_shared(self):
        class Custom(tensorflow.keras.optimizers.SGD):
            def __init__(self, skipped=(), **options):
                super().__init__(**options)
                self.skipped = list(skipped)

        with support.eager_mode():
            optimizer = Custom(["bias"])
            optimizer.warmup = 7
            wrapped = wrapper("horovod.keras")(optimizer)
            optimizer.skipped.append("later")
            self.assertEqual((list(wrapped.skipped), wrapped.warmup), (["bias"], 7))


if __name__ == "__main__":
    testing.main()
