"""Ordinary classes, compiled to stateful dataflow graphs (Java2SDG, by Fernandez and others).

fields      how a class declares its state
marking     `@ab.atomic`, with `undoing` for plain objects, and `views` of the fields for both
elements    how each kind of field is kept on a worker
compiled    what the compiler gives: tasks, and the dataflows between them
compiler    from a method's source to its tasks
runtime     the vats that run them
drawing     a compiled program as a picture
graph       `ab.compile` and `ab.Graph`, which join all of these
"""
