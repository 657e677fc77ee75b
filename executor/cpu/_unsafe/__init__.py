"""The only part of the engine that handles addresses.

`_table` proves that a table stays inside buffers of given layouts, and `_native` runs it only on
arrays of those layouts. Most modules here load LLVM or Numba, so this one imports none of them.
"""
