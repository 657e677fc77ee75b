"""The service: a worker, the device that stands for it, and sockets between them.

`_worker` and `_remote` know no transport. Nothing here but `_limits` is imported until it is used.
"""
