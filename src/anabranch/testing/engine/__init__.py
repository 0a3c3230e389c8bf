"""The engine conformance suite, one topic to a module."""
