"""The programs of the papers. Each runs as `anabranch example NAME`."""
