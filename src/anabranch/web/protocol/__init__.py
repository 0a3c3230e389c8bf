"""What both ends of a web-key share: its form, the JSON on the wire, and channels."""
