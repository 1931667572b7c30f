"""Who is in the job: discovery, roles, servers, handshakes and liveness."""
