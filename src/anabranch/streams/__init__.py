"""Lazy pipelines, and how they become tasks for an engine.

A module imports only from the rows below its own:

    file_readers, server_readers    `ab.read_*`
    reading, natives, catalog       `ab.read`; streams over an engine's data; collections as files
    collection                      `Collection`, and the contract of a catalog
    stream                          `Stream`, whose steps only build a plan
    runnable, windowed              the terminals of `Stream`; `WindowedStream`
    batch_formats, distinct,        check the arguments of one method of `Stream` each, and make
    joins, map_async                its steps
    running/                        a batch job, which gives each stage's tasks to its engine
    planning/                       cuts a plan into stages, joined by exchanges
    registry, calls                 engines by name; steps that call vats
    engine                          the contract of an engine
    tasks/                          one task on a worker: an inlet, a fused loop and an outlet
    time/                           event time, for batch and live engines
    plan                            a source and its steps, as data
    collecting/, windows            collectors; times and their windows
    labels, collection_names, sink_output

Three imports go upward, for annotations only, because the public API refers to itself: `windowed`
names `Stream`, and `runnable` and `engine` name what is in `collection`.
"""
