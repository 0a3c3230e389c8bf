"""Drive the protocol for real: in this process, or in supervised processes on this machine."""
