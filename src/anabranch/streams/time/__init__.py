"""Event time: how a record's time is read, and the windows that it falls in."""
