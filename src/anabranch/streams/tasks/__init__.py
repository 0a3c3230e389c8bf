"""What runs on a worker.

`program` runs one task: records come from one of the `inlets`, pass through the loop that `fusion`
writes, and end in one of the `outlets`. `context` is the task's state. Records travel as `frames`,
which a `spool` spills to disk.

outlet          the base class of the outlets
buckets         the buckets of a shuffle, as a task receives them
keyed_inlets    the inlets of `process`, and of steps that go by event time
rebatching      gathers the batches of `map_batches`, and `batch_calls` calls its function
async_calls     the calls of `map_async`, which run in the client or in a live job
task_logs       carries what a task logs on a cluster to the program
column_*        the inlets, steps and outlets for batches in columns
"""
