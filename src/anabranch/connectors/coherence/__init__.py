"""Oracle Coherence, through its Python client and a gRPC proxy."""
