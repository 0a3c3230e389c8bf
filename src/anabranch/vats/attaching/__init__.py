"""Let other processes call a store's vats, as clients of their own.

A client connects to the owner once for each host, and once for requests to the owner itself. The
owner checks who it is, and then gives each host its connection, so calls do not pass through it.

addresses   where the owner listens
greeting    how each side proves who it is
listener    the owner's side
link        the client's side, which also follows the store from one owner to the next
relay       carries packets for hosts that cannot be given a connection
tunnel      TLS
"""
