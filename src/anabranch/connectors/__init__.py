"""Sources and sinks. `anabranch.sources` and `anabranch.sinks` are their public names.

source, following, sink                 the contracts
diverting                               bad records, and `on_error=`
cursor, numbered, transaction, rows     parts that connectors share
items, function, discard                Python's own iterables and functions
arrow/, dataframes                      Python values to Arrow's and back, and to pandas
files/, kafka/, postgres/, coherence/   a folder for each system
"""
