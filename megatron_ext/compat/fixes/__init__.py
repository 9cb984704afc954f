"""Fix Megatron faults that change a run's results, or stop a run, on any machine. Review these patches."""
