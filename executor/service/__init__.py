"""The service: a worker, the device that stands for it, and sockets between them.

`_worker` and `_remote` know no transport. No module but `_limits` is imported until it is used.
"""

from . import ray as ray  # imported with eagerly, or its frames would count as the user's
