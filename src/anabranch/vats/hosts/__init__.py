"""Run the protocol of `vats.core` for real, with threads, sockets and processes.

In the owner, the process that opened the cluster:

- `session` drives the client, with `awaiting` for asyncio.
- `fleet` is the interface to wherever the hosts run. `in_process` and `processes` implement it, and
  so does `engines.ray.fleet`. `supervised` restarts hosts, and `waking` and `client_sockets` are
  bases for fleets that have threads or sockets of their own.

In a host:

- `runner` steps one host against the store, and runs its effects.
- `loop` is the main loop of a host that has a process to itself, over any transport.
- `process` starts that loop in a child process, with `sockets` as its transport.

`notices` logs what hosts report. `code` sends a host the code that it cannot import.
"""
