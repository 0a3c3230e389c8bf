"""From a method's source to its tasks, one pass to a file. `pipeline` runs them in this order.

Dataflow construction:
    source        read each function, and give its variables names of their own
    accesses      find where it touches state, and at which key
    flatten       split expressions until each statement touches one place, with the help of
      inlining      for helpers that touch state,
      iteration     for comprehensions, whole fields and all replicas, and
      emitter       the base class through which those two add statements
    control       make a graph of operations, leaving whole what stays at one place
    cutting       cut that into tasks, and find the variables that are live between them
    aliases       refuse a change to state through a variable that has crossed a cut
    dependencies  warn where a write depends on a read before a cut
Code generation:
    generate      emit a Python function for each task
    describing    say what each task touches, for the runtime and for drawings
An atomic method is not cut. After `source` and `accesses`, it goes through:
    transaction_checks  refuse what it cannot do safely
    predicting          find the keys that follow from its arguments
    transactions        emit it to run on entries that are fetched for it

They build on `anabranch.cutting`. A *place* is where a statement must run: at one key of a
partitioned field, or at one replica of a partial one. A *cut* is where a call may change workers.
"""
