"""What every other package stands on: errors, keys, shipping of code, and worker processes."""
