"""Nexmark on anabranch, on Flink SQL, and on the fastest peer that runs Python functions.

`compare` is the benchmark. Each contender has two methods, which take a query's name and the folder
of its input: `rows` gives the final result, and `seconds` times a run into a discarding sink.

Flink's environment imports this package and has no anabranch, so this file imports nothing.
"""
