"""Write in two steps: stage records in hidden files as they come, and publish many at once.

File sinks that partition or roll use it, and so do the sinks for Delta Lake and Iceberg. Staged
files lie with the output, where others may write, so they hold Arrow or MessagePack and no pickles.

rolling             `roll_size=` and `roll_seconds=`
attempts, appender  staging in a batch job, and in a live job
regrouping          sort staged data by partition, in bounded memory
tables              the same for Arrow tables, and their form when staged
"""

STAGING_FOLDER = "_anabranch"
"""Readers, and the clean-up of Delta Lake and Iceberg, pass over a name like this."""
