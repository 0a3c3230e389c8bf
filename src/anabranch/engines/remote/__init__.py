"""What the engines that run on another system share.

`engine` is their base class, `private` holds a private cluster in a child process, and `blocks`
turns a task's input and output into bytes. `tables` finds the schema of an exported table. The
user's code gets there by `shipping.bundle`.
"""
