"""Who is in the job: discovery, roles, hosts, GPUs and servers.

TensorFlow's server listens on every interface, with no credentials, and has no option against
either. So it gets a port of its own, whose packet filter passes only loopback traffic from one
source port that the task holds. Until that filter is on, a socket of graphsync's shares the port
and drops every packet.

The task's listed port tells the job's tasks from gRPC's clients by their first bytes. Tasks prove
themselves by an HMAC. A gRPC client cannot, so the kernel of its host is asked whose socket it is,
by `sock_diag`. Admitted connections are then copied through. Sessions in the task's own process
skip all that.
"""
