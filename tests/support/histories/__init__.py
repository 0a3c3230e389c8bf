"""Check that concurrent calls are strictly serializable, in the manner of Elle (Kingsbury and
Alvaro, 2020). Calls append unique numbers to lists, so a read shows the order of the writes.

recording   the program, and a run of it under the simulator's faults
checking    finds what is wrong in a history

`python -m histories FIRST COUNT` checks that many seeds.
"""
