"""Run the production protocol in one thread, under a fake clock and seeded faults.

`simulator` is what tests use, and `driver` runs events while a test waits. `world` has the clock,
the events and the faults, `network` carries packets, and `process` is one simulated host.
`aliases` checks a vat's state before each commit.
"""
