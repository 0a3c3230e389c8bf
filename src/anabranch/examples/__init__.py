"""The programs of the papers, and other examples. Each runs as `anabranch example NAME`."""
