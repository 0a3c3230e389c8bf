"""Look into a store and act on it, running or stopped, without the user's code.

operator    `ab.Operator`, which the commands and the dashboard use
access      how it reaches a store
troubles    what is failing
listing     vats, jobs and services, by filter
showing     all about one of them
values      state as plain data
changing    retry, cancel, skip and rescale
"""
