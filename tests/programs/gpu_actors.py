"""Two Ray actors train on simulated GPUs, which Ray hands out."""

import os

import ray


@ray.remote(num_cpus=0, num_gpus=1)
class Worker:
    def train(self, rank):
        import gpu_scenarios as scenarios
        import tensorflow.compat.v1 as tf

        import graphsync.ray

        tf.disable_v2_behavior()
        graphsync.ray.init(rank, 2, backend="nccl", timeout_secs=120)
        scenarios.train(scenarios.Model(), int(os.environ["CUDA_VISIBLE_DEVICES"]), tf.Session)
        scenarios.check_nccl(scenarios.STEPS)
        return graphsync.backend()


ray.init("local", num_cpus=1, num_gpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
workers = [Worker.remote() for _ in range(2)]
print("trained by", *ray.get([worker.train.remote(rank) for rank, worker in enumerate(workers)]))
