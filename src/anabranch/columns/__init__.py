"""Run plain Python functions on Arrow columns, with results that cannot be told from Python's.

    expression = translate(lambda r: r["price"] * 2)     # or it raises Untranslatable
    doubled = evaluate(expression, columns)              # or it raises Declined

Python defines what each operation means. An Arrow kernel stands in for it only where the two are
known to agree. Elsewhere Python's own operation runs on the column's values. If that raises, the
batch is *declined*, and the caller gives its records to the user's function instead.

functions/      from a function to an expression; this part needs no pyarrow
values, records the values of one batch, and the batch as a sequence of records
making          values from Python objects, from Arrow arrays, and from several batches
evaluating      run an expression: by structures.py, by kernels/, or by_value.py
keys, groups    equal keys, their order and their hashes; sums and extremes for each key
joining         the pairs of a join
unused_fields   records that lack the fields which no function uses

Importing this package does not import pyarrow.
"""
