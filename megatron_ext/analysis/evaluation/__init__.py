"""Score models with lm-evaluation-harness, and compare them example by example.

`run.evaluate_models` does the scoring. The classes exported here read results, and do not import torch.
"""

from .results import Evaluation
from .settings import Settings

__all__ = ["Evaluation", "Settings"]
