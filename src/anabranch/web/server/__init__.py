"""Serve a cluster's web-keys over HTTP."""
