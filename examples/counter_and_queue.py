"""Workers fill a counter and a queue on the ps, and the ps process itself reads them.

mpirun -n 3 python examples/counter_and_queue.py
"""

import tensorflow.compat.v1 as tf

import graphsync as gs

tf.disable_v2_behavior()
gs.init(num_ps=1, block_ps=False)
counter = gs.shared_variable("episodes", 0)
queue = gs.shared_queue("rewards", tf.int32, shapes=[])
reward = tf.placeholder(tf.int32, [])
report = tf.group(counter.assign_add(1), queue.enqueue(reward))
next_reward = queue.dequeue()

with gs.Session() as sess:
    if gs.is_ps():
        rewards = []
        try:
            while True:
                rewards.append(int(sess.run(next_reward)))
        except tf.errors.OutOfRangeError:  # The last worker has left, and the queue is empty.
            print(f"{sess.run(counter)} episodes, with rewards {sorted(rewards)}")
    else:
        for episode in range(3):
            sess.run(report, {reward: 10 * gs.rank() + episode})
