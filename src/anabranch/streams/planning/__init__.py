"""Cut a plan into stages, and say how each stage gets its input.

planner               walks the plan
lowering, screening   rewrite timed steps as plain ones, and add the checks for `on_error`
stages                `Stage`, `Feed`, and `StageRunner`, through which a feed runs stages
feeds, pieces         feeds from a source, and from stored partitions
exchanges, tee        feeds from earlier stages on the same engine
in_time               the exchange for steps that take each key's records in the order of time
async_feed            the feed in which the client makes the calls of `map_async`
handoff               feeds from another batch engine
whole_plans           feeds from an engine that takes a plan whole, such as the live one
column_mode           whether a job is worth planning in columns
columns, translated   which of its steps then run on columns
"""
