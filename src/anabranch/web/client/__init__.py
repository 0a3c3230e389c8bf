"""Call web-keys: `ab.connect`, and the client that serves it outside vats."""
