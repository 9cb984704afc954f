"""Say which settings a launch cannot run with, and what to pass in their place.

A rule is a plain function of the settings that yields `Refusal`s. It raises nothing and changes nothing, so
one launch can report every refusal together, and a test needs no launch.
"""

from argparse import Namespace
from itertools import chain

from megatron.training.config import PretrainConfigContainer

from ...errors import Refusal
from ...geometry.edit import Edit
from .backends import backend_rules
from .cuda_graphs import graph_rules
from .edits import edit_rules
from .features import feature_rules
from .zero import zero_rules


def before_validation(args: Namespace) -> list[Refusal]:
    """Return the refusals that need the flags as they were typed, before the backend's setup changes them."""
    return [refusal for refusal in backend_rules(args) if refusal.applies]


def after_validation(args: Namespace, edit: Edit, run: PretrainConfigContainer | None) -> list[Refusal]:
    """Return the refusals that read what Megatron derives from the flags.

    `run` is None if Megatron has refused the flags. The rules then use the flags alone.
    """
    rules = chain(feature_rules(args), graph_rules(args), zero_rules(args, run), edit_rules(args, edit, run))
    return [refusal for refusal in rules if refusal.applies]
