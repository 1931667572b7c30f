"""Who is in the job: discovery, roles, hosts, GPUs and servers."""
