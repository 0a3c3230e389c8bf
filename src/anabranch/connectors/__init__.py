"""Sources and sinks. `anabranch.sources` and `anabranch.sinks` are their public names.

source, following, sink, column_reader  the contracts
diverting, blaming                      bad records, and `on_error=`
holding, staging/                       sinks that publish many batches at once
classes, into, changes                  typed records, and `ab.Change`
cursor, numbered, transaction, rows     parts that connectors share
items, function, discard                Python's own iterables and functions
arrow/, dataframes                      Python values to Arrow's and back, and to pandas
files/, lake/, kafka/, postgres/,       a folder for each system
coherence/
"""
