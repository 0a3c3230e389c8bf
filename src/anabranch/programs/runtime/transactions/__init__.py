"""Run a service's atomic methods, one after another and in batches, in the vat of its controller.

The coordinator closes a gate on each worker, and waits for the calls that are under way. From then
on only it changes the fields. It fetches the entries that a batch needs, runs the batch on these
copies, and sends the writes and the answers in one commit. So there are no locks on keys, no
deadlock, and no second way to recover. The gates open again when another call needs them to.

coordinator   the queue, and what to do next
gate          a worker's side of taking turns
shards        a worker's side of fetching and writing
entries       the copies, and the limits on them
planning      which entries to fetch
running       run a batch, and commit each call to the copies
attempt       one run of one call
field_use     what that run has read and written
time_limit    give up on code that does not return
counts        what the status shows
"""
