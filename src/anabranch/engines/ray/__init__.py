"""Batch jobs and the hosts of vats on Ray. `connection` attaches to a Ray or starts a private one.

- Batch jobs: `engine` submits tasks, which run `worker`. `catalog` and `held` keep collections in
  Ray's object store.
- Vats: `fleet` starts and supervises an `actor` for each host, and `sender` carries packets to one.
"""
