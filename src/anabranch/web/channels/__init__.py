"""The vat that keeps a cluster's web-keys, and the durable ends of its channels."""
