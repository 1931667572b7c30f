"""What outlives the processes of a job that `graphsync run` launches again.

    graphsync run ── mpirun -n 1 ──► a daemon on each host ──► forkserver, with TensorFlow imported
         │           (stdin, stdout)     ▲ commits, endings          │ fork
         └────────── mpirun -n N ──► cli/task.py ──────────────► the script

The chief writes a commit, the job's own transport broadcasts it, and the first worker of each host
passes the finished file to its daemon. After a restart the newest copy on any host goes to the
chief.

Once one task has ended, mpirun kills the rest, so the first news decides what has happened. A task
that raises tells its daemon before it aborts. The daemons then kill that launch's tasks, and the
next launch starts without waiting for the old mpirun. A job has succeeded only if every task has
reported status 0.
"""
