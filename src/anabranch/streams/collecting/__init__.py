"""Collectors, which reduce records to a result, and the loop source that they write."""
