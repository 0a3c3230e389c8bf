"""The vat that keeps a cluster's web-keys, and the durable ends of its channels.

gateway     the vat, which has the three parts below
keys        the web-keys that the cluster has issued
incoming    calls that arrive on them
outgoing    calls that the cluster's vats make on web-keys
state       what `incoming` and `outgoing` read of the gateway
"""
