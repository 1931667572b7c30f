"""How a process ends: its exit status, signals, and noticing that another has ended.

Under a launcher, a task that fails aborts the job. A worker that finishes tells the others, and the
news spreads along O(log N) connections for each worker. When a transfer stalls, the first two
workers ask all the others who is still answering, so that the error can name the host.

Without a launcher, the chief or the first ps coordinates. It probes each task's port, twice a
second in a small job, and each task probes it. Under any launcher, a ps that confirms no message
for 85% of `timeout_secs` is lost: it has to be named before the workers time out on each other.
"""
