"""Four workers and a ps, started with multiprocessing, that begin at once and stay in step.

python examples/lock_step.py
"""

import multiprocessing
import sys

import tensorflow.compat.v1 as tf

import graphsync as gs


def task(cluster, job_name, task_index):
    tf.disable_v2_behavior()
    gs.init(cluster=cluster, job_name=job_name, task_index=task_index)  # A ps stays in here.
    with tf.device(gs.replica_device_setter()):
        total = tf.get_variable("total", initializer=0, use_resource=True)
        add = total.assign_add(1)
    with gs.MonitoredTrainingSession(recovery_wait_secs=0.1) as sess:
        for step in range(3):
            sess.run(add)
            gs.barrier("all have added")
            print(f"step {step}: worker {gs.rank()} sees {sess.run(total)}\n", end="", flush=True)
            gs.barrier("all have read")


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 2222
    addresses = [f"localhost:{port + number}" for number in range(5)]
    cluster = {"ps": addresses[:1], "worker": addresses[1:]}
    processes = [
        multiprocessing.Process(target=task, args=(cluster, job_name, task_index))
        for job_name, members in cluster.items()
        for task_index in range(len(members))
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
