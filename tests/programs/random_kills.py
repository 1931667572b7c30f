"""Kills a random worker at a random moment, again and again, and resumes the job after each.

Usage: random_kills.py FOLDER ROUNDS [SEED]. The workers are forked, so a round is quick.
"""

import glob
import multiprocessing
import os
import random
import signal
import sys
import time

import numpy as np
import tensorflow.compat.v1 as tf

import graphsync as gs
from graphsync.cluster.addresses import reserve_port

WORKERS, TOLD_OF_THE_DEATH = 2, 3


def work(addresses, rank, folder, steps):
    """At step s every weight is -s, and so a checkpoint that mixes two steps shows."""
    tf.disable_v2_behavior()
    try:
        gs.init(cluster={"worker": addresses}, job_name="worker", task_index=rank, timeout_secs=60)
        weights = [tf.Variable(tf.zeros([400000])) for _ in range(3)]
        step = tf.train.get_or_create_global_step()
        optimizer = gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
        train = optimizer.minimize(tf.add_n(list(map(tf.reduce_sum, weights))), step)
        with gs.MonitoredTrainingSession(checkpoint_dir=folder, save_checkpoint_steps=2) as sess:
            start, values = sess.run_step_fn(
                lambda step_context: step_context.session.run([step, weights])
            )
            assert np.array_equal(values, np.full([3, 400000], -start)), "a torn checkpoint"
            steps.put(int(start))
            while True:
                sess.run(train)
    except gs.PeerFailedError:
        os._exit(TOLD_OF_THE_DEATH)


def is_saving(folder, older):
    return bool(set(glob.glob(folder + "/*te*mp*") + glob.glob(folder + "/*.tmp*")) - older)


def one_round(folder, choices):
    """The step that it resumed from, and whether the kill came during a save."""
    steps = multiprocessing.Queue()
    older = set(glob.glob(folder + "/*"))
    with reserve_port() as first, reserve_port() as second:
        addresses = [f"127.0.0.1:{holder.getsockname()[1]}" for holder in (first, second)]
        workers = [
            multiprocessing.Process(target=work, args=(addresses, r, folder, steps), daemon=True)
            for r in range(WORKERS)
        ]
        for worker in workers:
            worker.start()
        (resumed,) = {steps.get(timeout=90) for _ in workers}
    in_a_save, deadline = choices.random() < 0.5, time.monotonic() + 30
    while tf.train.get_checkpoint_state(folder).model_checkpoint_path.endswith("-0"):
        assert time.monotonic() < deadline, "the job does not train"
    time.sleep(choices.uniform(0, 0.15))
    while in_a_save and not is_saving(folder, older):
        assert time.monotonic() < deadline, "the chief does not save"
    victim = workers[0] if in_a_save else choices.choice(workers)
    os.kill(victim.pid, signal.SIGKILL)
    for worker in workers:
        worker.join(30)
        wanted = -signal.SIGKILL if worker is victim else TOLD_OF_THE_DEATH
        assert worker.exitcode == wanted, f"a worker ended with {worker.exitcode}"
    return resumed, is_saving(folder, older)


folder, rounds, *seed = sys.argv[1:]
choices = random.Random(int(*seed))
starts, torn = zip(*(one_round(folder, choices) for _ in range(int(rounds))))
assert list(starts) == sorted(starts) and starts[-1] > 0, starts
print(
    f"{rounds} kills, {sum(torn)} in the middle of a save; all resumed whole, to step {starts[-1]}"
)
