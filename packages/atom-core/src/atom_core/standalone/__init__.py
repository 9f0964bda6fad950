"""The built-in backbone, for tests, benchmarks and scripts. It is not a server."""
