"""Delta Lake and Iceberg tables. Their libraries keep the logs, and `connectors.staging` batches.

source, history     reading and following, and what a format provides for that
sink, destination   writing, and what a format provides for that
fitting, schemas    records to Arrow, in the types of a table whose schema may grow
change_rows         the rows that an `ab.Change` becomes
upserts             reducing many changes to one for each key
storage             options for S3, and the libraries' errors
delta/, iceberg/    the two formats
"""
