"""Score models with lm-evaluation-harness, and compare them example by example.

`run.evaluate_models` does the scoring. What is exported here reads results, and imports no torch.
"""

from .results import Evaluation
from .settings import Settings

__all__ = ["Evaluation", "Settings"]
