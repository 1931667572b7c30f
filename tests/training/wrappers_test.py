"""A wrapped optimizer keeps its own behaviour, and its gradients are reduced exactly once."""

import inspect
import itertools
from unittest import mock

import models
import numpy as np
import support
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import graphsync as gs
import graphsync.horovod as hvd
from graphsync import testing
from graphsync.testing import multiprocess

SGD = tf.train.GradientDescentOptimizer
LossScale = tf.train.experimental.MixedPrecisionLossScaleOptimizer
REFUSED = {"SyncReplicas", "AGN", "ElasticAverage", "ModelAverage"}


def model(x, ids):
    return models.tied_embedding(x, ids, use_resource=True) + tf.reduce_mean(
        tf.square(x * models.weights("scale", [5], use_resource=True) - 1)
    )


def loss_scale(optimizer):
    return LossScale(optimizer, tf.train.experimental.DynamicLossScale(1024, increment_period=3))


def every_optimizer():
    modules = [tf.train]
    if tf.__version__.startswith("1."):
        from tensorflow.contrib import opt

        modules.append(opt)
    found = {name: getattr(module, name) for module in modules for name in dir(module)}
    return {
        name: cls
        for name, cls in found.items()
        if inspect.isclass(cls) and issubclass(cls, tf.train.Optimizer) and name != "Optimizer"
    }


def construct(cls):
    """With plain values for whatever it asks for."""
    step = tf.train.get_or_create_global_step()
    known = {
        **dict.fromkeys(["opt", "optimizer"], SGD(0.1)),
        **dict.fromkeys(["custom_getter", "ea_custom_getter", "ma_custom_getter"], mock.Mock()),
        **{"learning_rate": 0.1, "momentum": 0.5, "weight_decay": 0.01, "epsilon": 1e-2},
        **{"global_step": step, "staleness": 1, "max_norm": 0.5, "replicas_to_aggregate": 2},
        **{"num_worker": 2, "is_chief": True, "loss_scale": 8, "eps": 0.1},
        "vars_to_clip_dims": {variable: [0] for variable in tf.trainable_variables()[-1:]},
    }
    return cls(**{name: known[name] for name in inspect.signature(cls).parameters if name in known})


class ConformanceTest(support.TestCase):
    @multiprocess(timeout_secs=400)
    def test_every_optimizer_equals_one_process_or_is_refused_by_name(self):
        checked = set()
        for name, cls in sorted(every_optimizer().items()):

            def build(x, ids, wrap, cls=cls):
                loss = model(x, ids)
                optimizer = wrap(construct(cls))
                # A decoupled weight decay races with the forward pass, in one process too.
                decays = "weight_decay" in inspect.signature(cls).parameters
                with tf.control_dependencies([loss] * decays):
                    return optimizer.minimize(loss, tf.train.get_global_step())

            with self.subTest(name):
                if name[: -len("Optimizer")] in REFUSED:
                    self.assertRaisesRegex(TypeError, name, models.train_together, build)
                else:
                    models.assert_equals_one_process(build, 2e-4, steps=3)
                    checked.add(name)
        self.assertGreaterEqual(len(checked), 25 if tf.__version__.startswith("1.") else 10)

    @parameterized.parameters(itertools.permutations(["loss scale", "accumulate", "distribute"]))
    @multiprocess()
    def test_wrappers_in_any_order_with_an_overflow(self, *order):
        """Two passes of 12 rows are one step of 24. The third pass has a NaN on worker 1."""

        def fed(step):
            x, ids = models.batch(step)
            x[1, 0] = np.nan if step == 2 else 0
            return x, ids

        wrappers = {
            "loss scale": loss_scale,
            "accumulate": lambda inner: hvd.DistributedOptimizer(
                inner, backward_passes_per_step=2, average_aggregated_gradients=True
            ),
            "distribute": gs.DistributedOptimizer,
        }

        def build(x, ids, _):
            optimizer = tf.train.MomentumOptimizer(0.1, 0.5)
            for name in order:
                optimizer = wrappers[name](optimizer)
            return optimizer.minimize(model(x, ids))

        together = models.train_together(build, 12, fed)
        alone = models.train_alone(
            lambda x, ids, _: loss_scale(tf.train.MomentumOptimizer(0.1, 0.5)).minimize(
                model(x, ids)
            ),
            6,
            lambda step: list(map(np.concatenate, zip(fed(2 * step), fed(2 * step + 1)))),
        )
        for name, value in alone.items():
            self.assertClose(together[name], value)

    @parameterized.product(place=["inside", "outside"], op=["mean", "sum"])
    @multiprocess(2, 1)
    def test_a_loss_scale_on_a_ps_moves_once_a_step(self, place, op):
        def fed(step):
            x, ids = models.batch(step)
            x[1, 0] = np.nan if step == 1 else 0
            return x, ids

        def build(x, ids, wrap):
            share = gs.size() if op == "sum" and wrap is gs.DistributedOptimizer else 1
            with tf.container(f"{place}{op}"):
                inner = wrap(SGD(0.1), op=op) if place == "outside" else SGD(0.1)
                outer = loss_scale(inner) if place == "outside" else wrap(loss_scale(inner), op=op)
                return outer.minimize(model(x, ids) / share, tf.train.get_or_create_global_step())

        models.assert_equals_one_process(build, steps=6, fed=fed)

    @multiprocess(2, 1)
    def test_state_on_a_ps_that_cannot_be_reached_is_refused(self):
        with tf.device(gs.replica_device_setter()):
            optimizer, w = loss_scale(gs.DistributedOptimizer(SGD(0.1))), tf.Variable(1.0)
            with self.assertRaisesRegex(ValueError, "LossScaleOptimizer keeps state on a ps"):
                optimizer.apply_gradients([(tf.constant(1.0), w)])


class Shrinking(tf.train.MomentumOptimizer):
    def __init__(self, way):
        super().__init__(0.1, 0.5)
        self.way, self.factor, self.inner = way, 0.5, SGD(0.1)

    def minimize(self, loss, global_step=None, only=None):
        chosen = only or tf.trainable_variables()
        if self.way == "minimize":
            update = super().minimize(loss, global_step)
        elif self.way == "super":
            update = super().apply_gradients(super().compute_gradients(loss), global_step)
        elif self.way == "inner":
            update = self.inner.minimize(loss, global_step)
        else:
            every = tf.trainable_variables()
            update = self.apply_gradients(zip(tf.gradients(loss, every), every), global_step)
        with tf.control_dependencies([update]):
            return tf.group([v.assign(v.read_value() * self.factor) for v in chosen])

    def train_op(self, loss):
        return self.minimize(loss)


class OwnMethods:
    def test_its_own_minimize_arguments_and_attributes(self):
        for way in ("minimize", "super", "inner", "tf.gradients"):

            def build(x, ids, wrap, way=way):
                with tf.container(way.replace(".", "")):
                    loss, optimizer = model(x, ids), wrap(wrap(Shrinking(way)))
                    optimizer.factor = 0.9
                    if way == "super":
                        return optimizer.train_op(loss)
                    step = tf.train.get_or_create_global_step()
                    return optimizer.minimize(loss, step, only=tf.trainable_variables()[:1])

            with self.subTest(way):
                models.assert_equals_one_process(build)


@support.everywhere(workers=2)
class OwnMethodsTest(OwnMethods, support.TestCase):
    def test_decay_var_list(self):
        if not tf.__version__.startswith("1."):
            self.skipTest("needs tf.contrib")
        from tensorflow.contrib.opt import AdamWOptimizer

        def build(x, ids, wrap):
            loss = models.embedding(x, ids, use_resource=True)
            optimizer = wrap(AdamWOptimizer(0.1, 0.01, epsilon=1e-3))
            first, second = tf.trainable_variables()
            pairs = optimizer.compute_gradients(loss)
            with tf.control_dependencies([loss]):  # Or its decay races with the forward pass.
                steps = [
                    optimizer.minimize(loss, decay_var_list=[first]),
                    optimizer.apply_gradients(pairs, None, None, [second]),
                ]
            return lambda number: steps[number % 2]

        models.assert_equals_one_process(build)

    def test_a_minimize_that_cannot_be_reached_is_refused(self):
        class ByHand(SGD):
            def minimize(self, loss):
                return w.assign_sub(tf.gradients(loss, w)[0])

        w = tf.Variable(1.0)
        optimizer = gs.DistributedOptimizer(ByHand(1.0))
        self.assertRaisesRegex(
            TypeError, "ByHand.minimize calls neither", optimizer.minimize, w * w
        )


@support.everywhere(workers=2, ps=1)
class OwnMethodsOnPsTest(OwnMethods, support.TestCase):
    def test_a_write_before_the_update_is_refused(self):
        class ShrinksFirst(SGD):
            def minimize(self, loss):
                with tf.control_dependencies([w.assign(w / 2)]):
                    return super().minimize(loss)

        with tf.device(gs.replica_device_setter()):
            w, optimizer = tf.Variable(1.0), gs.DistributedOptimizer(ShrinksFirst(1.0))
            self.assertRaisesRegex(TypeError, "writes to a ps", optimizer.minimize, w * w)


@support.everywhere(workers=2)
class OnceTest(support.TestCase):
    def test_nested_wrappers_and_reductions_by_hand(self):
        class ReducesByHand(SGD):
            def compute_gradients(self, *args, **kwargs):
                pairs = super().compute_gradients(*args, **kwargs)
                return [(gs.allreduce(gradient, "sum"), variable) for gradient, variable in pairs]

        def summing(inner):
            return gs.DistributedOptimizer(inner, "sum")

        def theirs(inner):
            return hvd.DistributedOptimizer(inner, op=hvd.Sum)

        def again(pairs):
            return SGD(1.0).apply_gradients(gs.reduce_gradients(pairs, "sum"))

        for number, build in enumerate(
            [
                lambda loss: summing(summing(SGD(1.0))).minimize(loss),
                lambda loss: summing(theirs(SGD(1.0))).minimize(loss),
                lambda loss: theirs(summing(SGD(1.0))).minimize(loss),
                lambda loss: summing(loss_scale(summing(SGD(1.0)))).minimize(loss),
                lambda loss: summing(ReducesByHand(1.0)).minimize(loss),
                lambda loss: theirs(ReducesByHand(1.0)).minimize(loss),
                lambda loss: again(summing(SGD(1.0)).compute_gradients(loss)),
                lambda loss: again(ReducesByHand(1.0).compute_gradients(loss)),
            ]
        ):
            with self.subTest(number), tf.Graph().as_default(), gs.Session() as sess:
                w = tf.Variable(1.0)
                train = build(w * [10.0, -1.0][gs.rank()])
                gs.initialize(sess)
                sess.run(train)
                self.assertEqual(sess.run(w), -8)
                self.assertEqual([op.type for op in sess.graph.get_operations()].count("While"), 1)
        self.assertRaisesRegex(
            ValueError, "Wrap it once", summing, gs.DistributedOptimizer(SGD(1.0))
        )

    def test_what_a_smaller_group_has_reduced_is_reduced_again(self):
        part = [gs.group([0]), gs.group([1])][gs.rank()]
        w = tf.Variable(0.0)
        (own,) = tf.gradients(w * [2.0, 10.0][gs.rank()], w)
        partial = [gs.allreduce(own, group=part), *gs.reduce_gradients([own], group=part)]
        updates = [gs.DistributedOptimizer(SGD(1.0)).apply_gradients([(g, w)]) for g in partial]
        means = gs.reduce_gradients(partial)
        with gs.Session() as sess:
            gs.initialize(sess)
            self.assertClose(sess.run(means), [6, 6])
            for update in updates:
                sess.run(update)
            self.assertClose(sess.run(w), -12)

    def test_a_second_sum_by_hand_is_refused(self):
        [(reduced, _)] = gs.DistributedOptimizer(SGD(1.0)).compute_gradients(tf.Variable(1.0) * 2)
        self.assertRaisesRegex(ValueError, "sums a gradient that has", gs.allreduce, reduced, "sum")

    def test_an_eager_sum_that_has_been_clipped_is_not_summed_again(self):
        with support.eager_mode():
            w, optimizer = (
                tf.Variable(0.0, use_resource=True),
                gs.DistributedOptimizer(SGD(1.0), "sum"),
            )
            for reduce in (gs.reduce_gradients, gs.allreduce):
                (total,) = reduce([tf.constant(gs.rank() + 1.0)], "sum")
                pairs = [(tf.minimum(total, 100), w)]
                self.assertRaisesRegex(ValueError, "cannot tell", optimizer.apply_gradients, pairs)
                optimizer.apply_gradients(pairs, reduced=True)
            optimizer.apply_gradients([(tf.constant(gs.rank() + 1.0), w)])
            self.assertEqual(w.numpy(), -9)

    def test_the_stand_in_averages_what_tf_gradients_gives(self):
        w = tf.Variable(0.0)
        pairs = zip(tf.gradients(w * (gs.rank() + 1), w), [w])
        train = hvd.DistributedOptimizer(SGD(1.0)).apply_gradients(pairs)
        with gs.Session() as sess:
            gs.initialize(sess)
            sess.run(train)
            self.assertEqual(sess.run(w), -1.5)

    def test_a_gradient_penalty(self):
        def smooth(x, ids):
            return tf.reduce_mean(tf.tanh(x * models.weights("w", [5])) ** 2)

        for loss_of in (smooth, models.embedding):

            def build(x, ids, wrap, loss_of=loss_of):
                loss, optimizer = loss_of(x, ids), wrap(SGD(0.1))
                slopes = [tf.convert_to_tensor(g) for g, _ in optimizer.compute_gradients(loss)]
                return optimizer.minimize(loss + tf.add_n(list(map(tf.nn.l2_loss, slopes))))

            models.assert_equals_one_process(build)

    def test_the_stand_in_counts_the_step_that_it_is_given(self):
        w, mine, graphs = tf.Variable(0.0), tf.Variable(0), tf.train.get_or_create_global_step()
        train = hvd.DistributedOptimizer(SGD(1.0), backward_passes_per_step=2).minimize(w * 1, mine)
        with gs.Session() as sess:
            gs.initialize(sess)
            for _ in range(5):
                sess.run(train)
            self.assertEqual(sess.run([w, mine, graphs]), [-4, 5, 0])

    def test_each_compute_gradients_of_the_stand_in_has_its_own_schedule(self):
        made = [tf.Variable(0.0), tf.Variable(0.0)]
        optimizer = hvd.DistributedOptimizer(SGD(1.0), backward_passes_per_step=2)
        computed = [optimizer.compute_gradients(w * (gs.rank() + 1), [w]) for w in made]
        steps = list(map(optimizer.apply_gradients, computed))
        with gs.Session() as sess:
            gs.initialize(sess)
            for which in (0, 1, 0, 0, 0):
                sess.run(steps[which])
            self.assertEqual(sess.run(made), [-6, 0])


if __name__ == "__main__":
    testing.main()
