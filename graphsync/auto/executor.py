"""What every worker but the chief does: it runs the plans that it is sent, and nothing else."""

from __future__ import annotations

import signal
import sys
from typing import NoReturn

from graphsync import compat
from graphsync.analysis.ancestry import VARIABLES
from graphsync.auto import commands, loading
from graphsync.auto.kept import Kept
from graphsync.auto.settings import Settings
from graphsync.auto.shares import OwnShares
from graphsync.compat import tf
from graphsync.ops.lowering import waiting
from graphsync.process.signals import SIGNALS
from graphsync.runtime.job import Job
from graphsync.util import errors


class _Replica:
    """An executor's counterpart of one of the script's Sessions."""

    def __init__(self, job: Job, settings: Settings) -> None:
        wanted = settings.adopt(job.task_server.local_rank)
        graph, self._group = tf.Graph(), job.group
        self.sess = tf.Session(graph=graph, config=job.session_config(wanted, graph))
        self.variables = loading.Variables(self.sess)
        self.runners: dict[str, loading.Runner] = {}
        self.shares = OwnShares(self.sess)
        self._kept = Kept(self.sess)
        self._graphs: list[tf.Graph] = []
        self._shared: set[str] = set()

    def load(self, plans: loading.Portable) -> None:
        graph_def = tf.GraphDef.FromString(plans.graph_def)
        shared = [n for n in map(tf.NodeDef.FromString, plans.shared) if n.name not in self._shared]
        graph_def.node.extend(shared)
        self.variables.add(graph_def, [node for node in shared if node.op in VARIABLES])
        self._graphs += loading.add_collectives(graph_def, self._group, plans.signatures)
        compat.extend_session(self.sess, graph_def)
        self._shared.update(node.name for node in shared)
        for signature in plans.signatures:
            self.runners[signature.prefix] = loading.Runner(self.sess, signature, self._kept)


def serve(job: Job) -> NoReturn:
    """Obeys the chief's commands until it has left.

    What a signal means is for the script to say.
    """
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    group = job.group
    replicas: dict[int, _Replica] = {}
    while group.engine.failure is None:
        try:
            try:
                _obey(job, replicas, commands.receive(group))
            except tf.errors.OpError as error:
                is_own = not isinstance(error, errors.Error) and not waiting.original_error(error)
                commands.recover(group, (error.error_code, error.message) if is_own else None)
        except errors.Error:
            if group.engine.failure is None:
                raise
    if not isinstance(group.engine.failure, errors.PeerFinishedError):
        sys.exit(f"graphsync: {group.engine.failure}")
    sys.exit(0)


def _obey(job: Job, replicas: dict[int, _Replica], command: commands.Command) -> None:
    if isinstance(command, commands.Open):
        replicas[command.session] = _Replica(job, command.settings)
    elif isinstance(command, commands.Close):
        if command.session in replicas:
            replicas.pop(command.session).sess.close()
    elif isinstance(command, commands.Load):
        replicas[command.session].load(command.plans)
    elif isinstance(command, commands.Assign):
        values = commands.receive_values(job.group, command)
        replicas[command.session].variables.assign(command.variables, values)
    elif isinstance(command, commands.AddShares):
        replicas[command.session].shares.add(command.specs)
    elif isinstance(command, commands.UseShare):
        commands.gather_rows(job.group, replicas[command.session].shares.obey(command.order))
    else:
        replicas[command.session].runners[command.prefix].run(command.values, command.turn)
