"""Benchmarks. To add a row, write a generator of `harness.Case`s and list it in `report.ROWS`."""
