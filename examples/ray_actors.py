"""Four Ray actors with low-level TensorFlow 1 code sum their gradients, and all get w = -9.

python examples/ray_actors.py
"""

import ray


@ray.remote(num_cpus=0)  # With num_gpus=1, the sum runs over NCCL.
class Learner:
    def setup(self, rank, size):
        import tensorflow.compat.v1 as tf

        import graphsync as gs
        import graphsync.ray

        tf.disable_v2_behavior()
        graphsync.ray.init(rank, size)
        self.x = tf.placeholder(tf.float32, [])
        self.w = tf.Variable(1.0)
        optimizer = tf.train.GradientDescentOptimizer(1.0)
        gradients = gs.reduce_gradients(optimizer.compute_gradients(self.w * self.x), op="sum")
        self.train_op = optimizer.apply_gradients(gradients)
        self.sess = gs.Session()
        gs.initialize(self.sess)

    def step(self, x):
        self.sess.run(self.train_op, {self.x: x})
        return float(self.sess.run(self.w))


if __name__ == "__main__":
    learners = [Learner.remote() for _ in range(4)]
    ray.get([learner.setup.remote(rank, 4) for rank, learner in enumerate(learners)])
    print("w =", ray.get([learner.step.remote(x) for learner, x in zip(learners, [1, 2, 3, 4])]))
