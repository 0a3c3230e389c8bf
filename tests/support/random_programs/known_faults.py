"""Known faults that the generator keeps away from. Set a rule to False when its fault is mended.

A cut method that is not atomic, such as a transfer between two accounts, needs no rule. The manual
allows it, so the search for an interleaving does too.
"""

# A client's plain call overtakes its earlier `ab.once` call on the same key. So in a round whose
# order matters, the client makes all of its calls in one of the two ways.
AVOID_MIXING_ONCE_AND_PLAIN_CALLS = True

# After `xs, ys = self.d[k], self.d[j]`, a change to `xs` compiles, and is lost.
AVOID_ALIASES_FROM_A_TUPLE = True

# `xs = self.d[k]; self.c[j] = 1; xs.append(1); self.d[k] = xs` is refused, although the manual
# recommends writing back.
AVOID_WRITING_BACK_AN_ALIAS = True

# After a restart, a waiting call may run in the new code before a field that this adds is made. It
# then breaks with a KeyError.
AVOID_ADDING_A_FIELD_AT_A_RESTART = True

# A reader that is evicted after each turn starts at its first partition each time, and never gets
# past the ones that it has finished. So a stream has one partition.
AVOID_STREAMS_OF_SEVERAL_PARTITIONS = True

# A host that was replaced while it was suspended may read its successor's `ab.once` key. The
# simulator then raises a KeyError. So `ab.once` is used only without the simulator's own faults.
AVOID_ONCE_WITH_SUSPENDED_HOSTS = True

# A deployment does not wait for a plain call of the client that is still on its way, so the code
# may change under that call. So the client makes none in a round that deploys while it runs.
AVOID_PLAIN_CLIENT_CALLS_AT_A_DEPLOYMENT = True
