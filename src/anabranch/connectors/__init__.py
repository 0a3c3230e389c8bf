"""Sources and sinks. `anabranch.sources` and `anabranch.sinks` are their public names."""
