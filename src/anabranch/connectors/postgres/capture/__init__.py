"""Change capture, from PostgreSQL's logical replication with its own plug-in, `pgoutput`.

source              the options, and a batch job's read
follower            a live job's position: the copy of the tables, and then their changes
catalog, slot       the tables; the publication and the replication slot
copying             the rows that exist, in a snapshot that belongs to a place in the WAL
stream, wal         the replication connection, and the place in its transactions
decoding, loading   messages to `ab.Change`, and text to Python's values
"""
