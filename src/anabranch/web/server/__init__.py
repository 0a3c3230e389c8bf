"""Serve a cluster's web-keys over HTTP.

serving      `ab.serve`, which runs the app on uvicorn
app          the ASGI app
requests     reading a request within the limits of size, time and rate
directory    a cache of the gateway's keys
tls          the server's certificate
"""
