"""This machine and what it can reach: processes, files, temporary data and PostgreSQL."""
