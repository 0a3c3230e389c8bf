"""Cut a plan into stages, and say how each stage gets its input.

planner               walks the plan
lowering, screening   rewrite timed steps as plain ones, and add the checks for `on_error`
stages                `Stage`, `Feed`, and `StageRunner`, through which a feed runs stages
feeds, pieces         feeds from a source, and from stored partitions
exchanges, tee        feeds from earlier stages on the same engine
handoff               feeds from another batch engine
whole_plans           feeds from an engine that takes a plan whole, such as the live one
"""
