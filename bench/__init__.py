"""Benchmarks: anabranch and its peers side by side, with every result checked."""
