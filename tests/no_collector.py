"""The shared worker loads this, to show that it frees its clients' memory without the collector."""

import gc

gc.disable()
