"""Apache Iceberg, on the `pyiceberg` package.

table           finding a table in its catalog
source, sink    reading and following; appending and overwriting
"""
