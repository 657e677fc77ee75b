"""Reports on what the executors did."""
