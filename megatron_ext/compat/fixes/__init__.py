"""Mend faults of Megatron that change a run's results, or stop it, on any machine. Review these."""
