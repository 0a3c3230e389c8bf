"""Workflows: operations, linked in a graph, each spread over vats by a strategy of its own.

From the top down:

    workflow                                 build the graph, and deploy it
    deploying                                match it to the stored job, and start that
    job, job_state, rescaling                what `deploy` gives
    runtime                                  the vats that run it
    status                                   what they count
    nodes, plan, layout                      the graph as given, as checked, and as stored
    placing, time_links, drawing             its workers' hosts, its watermarks, and its picture
    operation, strategy, routing, context    what users implement, and what they are given
    groups, shortcuts                        what lets keys move, and what saves work per record
"""
