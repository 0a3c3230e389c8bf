"""Lazy pipelines, and how they become tasks for an engine.

A module imports only from the rows below its own:

    file_readers, server_readers    `ab.read_*`
    reading, natives, catalog   `ab.read`; streams over an engine's own data; collections as files
    collection                  `Collection`, and the contract of a catalog
    stream                      `Stream`, whose steps only build a plan
    windowed, joins             `WindowedStream`; the options of `join`
    running/                    a batch job, which gives each stage's tasks to its engine
    planning/                   cuts a plan into stages, joined by exchanges
    registry, calls             engines by name; steps that call vats
    engine                      the contract of an engine
    tasks/                      one task on a worker: an inlet, a fused loop and an outlet
    plan                        a source and its steps, as data
    collecting/, time/          collectors; windows
    labels, collection_names, sink_output

Three imports go upward, for annotations only, because the public API refers to itself: `windowed`
names `Stream`, and `stream` and `engine` name what is in `collection`.
"""
