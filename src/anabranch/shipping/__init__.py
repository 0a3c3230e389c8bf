"""Get the user's functions and classes to the processes that run them.

Code travels in three ways.

1. **Pickled with the job**, on every batch engine. `codec` pickles a job's functions by value, with
   what they capture, and then its records. `class_tokens` lets a class of `__main__` keep its
   identity, and `module_settings` carries the globals that the client has set in its modules.
   Modules are only named: the worker imports them.
2. **As source, in a bundle**, where a worker may be unable to import those modules: on Ray, Spark,
   Dask and Hadoop. `module_sources` gathers anabranch and the user's modules, `bundle` adds the
   pickled job, and `bootstrap` imports them from memory on the worker. A host of vats on Ray starts
   from a bundle too.
3. **On demand, by name**, to the hosts of vats. Their messages and stores hold names and never
   code. A host that meets a name from `__main__`, or that of a deployed workflow or program, asks
   the process that owns the cluster for it: see `on_demand`.

Before code travels, `bindings` freezes the variables that a function reads. `pickling` has the
picklers. They leave classes to `classes`, with `enums`, `structs` and `generic_models` for special
kinds, and typing objects to `hints`. When pickling fails, `culprit` finds the object at fault.
Once code is loaded, `arrival` sets up `string_annotations` and `process_pools` for it.

`snapshots` keeps all hosts of a cluster on one version of the user's modules, and `fingerprint`
tells whether two processes run the same program. `per_worker` is for objects that cannot be sent.
"""
