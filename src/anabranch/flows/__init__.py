"""Workflows: operations, linked in a graph, each spread over vats by a strategy of its own.

workflow, operation, strategy, job, status   what users write and call
plan, layout, deployment                     checking a workflow, and matching it to the store
controller, worker, reader, outbox, alarms   the vats that run it
"""
