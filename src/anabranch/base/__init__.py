"""What every other package stands on: errors, keys, stored names, files and processes."""
