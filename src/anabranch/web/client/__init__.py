"""Call web-keys.

references    `ab.connect`, and the reference that it gives
calling       the client that sends such a reference's calls from outside vats
"""
