"""Jobs with no launcher. Their tasks are forked from here, so TensorFlow is imported only once.

Usage: unlaunched.py FOLDER SCENARIO... It writes how each task ended to outcomes.json there.
"""

import contextlib
import faulthandler
import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from pathlib import Path

import tensorflow.compat.v1 as tf

import graphsync as gs
from graphsync.cluster.addresses import reserve_port

tf.disable_v2_behavior()
tf.logging.set_verbosity(tf.logging.ERROR)
FOLDER = Path(sys.argv[1])


def model(start=0.0):
    with tf.device(gs.replica_device_setter()):
        w, step = tf.Variable(start, name="w"), tf.train.get_or_create_global_step()
        return w, gs.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0)).minimize(
            w * 1.0, step
        )


def train(job, at_step_3=lambda: None, steps=10**6, session=gs.MonitoredTrainingSession, **options):
    gs.init(**options)
    w, step = model(job.number)
    with session(checkpoint_dir=str(job.folder) if gs.is_chief() else None) as sess:
        for number in range(steps):
            if sess.should_stop():
                return print(f"stopped after {number} steps", flush=True)
            if number == 3:
                at_step_3()
            sess.run(step)
        print(
            f"{gs.rank()} of {gs.size()} by {gs.backend()}: w moved by {sess.run(w) - job.number}",
            flush=True,
        )


def on_worker_1(action):
    return lambda: action() if gs.rank() == 1 else None


def clean(job):
    train(job, steps=5)


def proxied(job):
    os.environ.update(dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{job.proxy}"))
    os.environ.pop("no_proxy", None)
    clean(job)


def worker_raises(job):
    train(job, on_worker_1(lambda: {}["the cause"]))


def worker_exits(job):
    train(job, on_worker_1(lambda: sys.exit(3)))


def worker_aborts(job):
    train(job, on_worker_1(lambda: gs.abort("out of coffee")))


def worker_killed(job):
    def die_leaving_a_child():
        if not os.fork():
            time.sleep(8)
            os._exit(0)
        job.signal("worker 1", signal.SIGKILL)

    train(job, on_worker_1(die_leaving_a_child))


def ps_killed(job):
    train(job, on_worker_1(lambda: job.signal("ps 0", signal.SIGKILL)))


def ps_killed_under_tensorflows_session(job):
    def session(checkpoint_dir):
        return tf.train.MonitoredTrainingSession(
            gs.target(), gs.is_chief(), config=gs.session_config(), hooks=[gs.InitBarrierHook()]
        )

    train(job, on_worker_1(lambda: job.signal("ps 0", signal.SIGKILL)), session=session)


def ps_frozen(job):
    try:
        train(job, on_worker_1(lambda: job.signal("ps 0", signal.SIGSTOP)), timeout_secs=8)
    finally:
        if job.me == "worker 0":
            job.signal("ps 0", signal.SIGCONT)


def sigterm_for_the_ps(job):
    train(job, on_worker_1(lambda: job.signal("ps 0", signal.SIGTERM)))


def never_starts(job):
    if job.me != "worker 1":
        gs.init(timeout_secs=2)


def port_taken(job):
    with socket.socket() as squatter:
        if job.me == "ps 0":
            squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            squatter.bind(("", int(job.cluster["ps"][0].split(":")[1])))
            squatter.listen()
            gs.init()


def sigterm_for_all(job):
    train(job, on_worker_1(lambda: [job.signal(task, signal.SIGTERM) for task in job.tasks]))


def ctrl_c_for_one(job):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    train(job, on_worker_1(lambda: job.signal("worker 1", signal.SIGINT)))


def chief_hosts_after_it_has_finished(job):
    cluster = {
        "chief": job.cluster["ps"],
        "worker": job.cluster["worker"],
        "evaluator": ["localhost:1"],
    }
    name, index = job.me.replace("ps", "chief").split()
    gs.init(cluster=cluster, job_name=name, task_index=index)
    if not gs.is_chief():
        time.sleep(1.5)
        counter = gs.shared_variable("counter", 40)
        with gs.Session() as sess:
            print(f"rank {gs.rank()} read {sess.run(counter)}", flush=True)


class Job:
    def __init__(self, number, scenario, held, proxy):
        self.number, self.proxy, self.folder = float(number), proxy, FOLDER / f"{number}-{scenario}"
        self.folder.mkdir()
        ports = [
            f"localhost:{held.enter_context(reserve_port()).getsockname()[1]}" for _ in range(3)
        ]
        self.cluster = {"worker": ports[:2], "ps": ports[2:]}
        self.tasks = ["worker 0", "worker 1", "ps 0"]
        self.processes = {
            task: multiprocessing.get_context("fork").Process(
                target=self.run, args=(scenario, task)
            )
            for task in self.tasks
        }
        for process in self.processes.values():
            process.start()

    def run(self, scenario, task):
        self.me = task
        (self.folder / f"{task}.pid").write_text(str(os.getpid()))
        log = os.open(self.folder / f"{task}.log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable()
        kind, index = task.split()
        os.environ["TF_CONFIG"] = json.dumps(
            {"cluster": self.cluster, "task": {"type": kind, "index": index}}
        )
        globals()[scenario](self)

    def signal(self, task, number):
        os.kill(int((self.folder / f"{task}.pid").read_text()), number)

    def outcome(self, deadline):
        results = {"folder": str(self.folder), "cluster": self.cluster}
        for task, process in self.processes.items():
            while process.is_alive() and time.monotonic() < deadline:
                time.sleep(0.05)
            status = "hung" if process.is_alive() else process.exitcode
            process.kill()
            results[task] = [status, (self.folder / f"{task}.log").read_text()]
        return results


with contextlib.ExitStack() as held, socket.socket() as proxy:
    proxy.bind(("127.0.0.1", 0))
    proxy.listen()
    proxy.setblocking(False)
    outcomes, scenarios = {}, list(enumerate(sys.argv[2:]))
    for start in range(0, len(scenarios), 4):
        jobs = {
            name: Job(n, name, held, proxy.getsockname()[1])
            for n, name in scenarios[start : start + 4]
        }
        deadline = time.monotonic() + 60
        outcomes.update((name, job.outcome(deadline)) for name, job in jobs.items())
    outcomes["proxy was used"] = False
    with contextlib.suppress(BlockingIOError):
        outcomes["proxy was used"] = bool(proxy.accept())
(FOLDER / "outcomes.json").write_text(json.dumps(outcomes))
