"""Event time, as batch and live engines both run it.

carrying.py     rewrites a plan so that records carry their times
placing.py      finds a record's windows
keyed_logic.py  what one key does as time passes: stepping.py for `stateful_map`, processing.py for
                `process`, and pairing.py for `join(within=)`
timers.py       one key's timers; waiting.py has its records that wait for the watermark
process_context.py  the `ctx` of `process`
"""
