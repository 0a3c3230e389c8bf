"""What runs on a worker.

`program` runs one task: records come from one of the `inlets`, pass through the loop that `fusion`
writes, and end in one of the `outlets`. `context` is the task's state. Records travel as `frames`,
which a `spool` spills to disk.
"""
