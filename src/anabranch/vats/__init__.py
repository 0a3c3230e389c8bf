"""Plain objects that survive `kill -9`, and exchange messages exactly once.

cluster, verbs, status   what users call
authority                revocable references, makers and FarFile
hosts                    the drivers: processes, sockets, threads and supervision
store                    SQLite and PostgreSQL
core                     the protocol, with no I/O, clock or randomness of its own
containers               state that saves only what changed
references               references, promises, and how values are copied
"""
