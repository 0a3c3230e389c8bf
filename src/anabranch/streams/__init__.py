"""Lazy pipelines, and how they become tasks for an engine.

In the order that a job passes through them:

    stream, reading   the public API, which only builds a `plan`
    planner           cuts the plan into `stages`, joined by `exchanges`
    job               gives each stage's tasks to an `engine`
    program           one task on a worker: `inlets` -> `fusion` -> `outlets`
"""
