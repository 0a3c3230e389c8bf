"""Delta Lake and Iceberg tables. Their libraries keep the logs, and `connectors.staging` batches.

source, following   reading, in a batch job and in a live one
history             what a format provides for reading
sink, appender      writing, in a batch job and in a live one
writer              the steps that those two share
destination         what a format provides for writing
fitting, schemas    records to Arrow, in the types of a table whose schema may grow
change_rows         the rows that an `ab.Change` becomes
upserts             reducing many changes to one for each key
storage             options for S3, and the libraries' errors
delta/, iceberg/    the two formats
"""
