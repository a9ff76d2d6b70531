"""The chaos run and the benchmarks. They talk only to loopback."""
