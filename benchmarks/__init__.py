"""The benchmarks that `make bench` runs on an idle machine. docs/performance.md has the method and the figures."""
