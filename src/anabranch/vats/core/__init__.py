"""The protocol, as state machines. Processes and the simulator drive this same code.

It has no I/O, clock or randomness of its own. A driver feeds it packets, lends it a clock and a
read-only view of the store, and carries out what it returns: first the commit, then the rest.
"""
