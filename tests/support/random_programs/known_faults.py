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
