"""The vats that run a job: one controller, and a vat for each reader and worker."""
