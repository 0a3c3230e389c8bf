"""Sources and sinks for files.

text, jsonl, csv/, parquet/         the formats
finding, opening, textfile, lines   reading: list the files, decode them, cut them into ranges
json_columns                        reading JSON Lines into columns
folder_fields                       fields from name=value folders
tailing/                            reading files that grow
parts, output, appending            writing: what is shared, in a batch job, in a workflow
partitioning, rolled,               writing with partition_by=, roll_size= or roll_seconds=
rolled_appender
tables                              recognising a Delta Lake or Iceberg table
compression, archives               gzip, bz2, xz and zstd, and a workflow's output in them
hdfs, ranged                        file systems
"""
