"""Keep a released import path. Comparisons are in `megatron_ext.experiments`."""
