"""PostgreSQL, through psycopg.

source, snapshots   reading a table or a query, by several workers in one snapshot
polling, rounds     following a table by a column that grows
capture/            following every change, by logical replication
sink, writing       records to rows, and sending those in a batch job or a live one
statements, values  the SQL for one row, and checking values against their columns
session             a connection that runs one transaction after another
"""
