"""Stable Baselines: PPO2, DQN and SAC, each of which acts on what it has learnt."""

import os
import sys

import gym
import numpy as np
import stable_baselines as sb
import tensorflow as tf

early = {"learning_starts": 40, "batch_size": 16}
for agent, task, options in [
    (sb.PPO2, "CartPole-v1", {"n_steps": 32, "nminibatches": 2, "noptepochs": 2}),
    (sb.DQN, "CartPole-v1", early),
    (sb.SAC, "Pendulum-v0", early),
]:
    model = agent("MlpPolicy", gym.make(task), seed=1, n_cpu_tf_sess=1, **options).learn(64)
    print("loss:", *(np.abs(value).mean() for value in model.get_parameters().values()))
with model.graph.as_default():
    tf.train.Saver().save(model.sess, os.path.join(sys.argv[1], "model"))
