"""Run a compiled program on vats: workers hold the state, and a controller stands for the service.

deployment    checks a program against the stored service, and starts it
managing      `ab.Deployment`: status, rescaling and deleting
service       the reference that users call
controller    the vat that routes calls, and holds them back during a deployment
worker        the vat that holds a share of the state
executor      runs tasks on that share
loading       makes functions of the generated code, and routes calls with them
frames        pickles a call between two tasks
batches       divides a batch of calls between workers
guards        the run-time checks that generated code calls
transactions  runs atomic methods. Their generated code calls `looking_ahead`
"""
