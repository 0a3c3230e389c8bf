"""What both ends of a web-key share.

addresses      the form of a web-key, and allowed addresses
secret         keys and encryption that are derived from the secret
wire           values and errors as JSON
once           idempotency keys
channel        the sending end of a channel, which carries calls exactly once and in order
transport      a POST to a web-key, and its errors
connections    the urllib3 pools under `transport`, which check a server's pin
"""
