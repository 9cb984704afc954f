"""Ask the launch's rules about some flags, with no launch."""

import shlex
import sys
from typing import NamedTuple

from tests.support.ranks import on_ranks
from tests.support.training import TINY


class Refused(NamedTuple):
    before: list
    after: list
    """Without Megatron's validation, so that the flags need not fit one rank."""


def refusals(flags, site="value-full", te=None):
    def ask():
        from megatron_ext.compat import prepare_megatron

        prepare_megatron()
        from megatron_ext import Edit
        from megatron_ext.errors import listed
        from megatron_ext.training import backend, rules
        from megatron_ext.training.command_line import read_command_line

        sys.argv = ["pretrain_gpt_dirgeo.py", *shlex.split(f"{TINY} {flags}")]
        args = read_command_line().args
        backend.accept_megatrons_spellings(args)
        before = rules.before_validation(args)
        backend.pick_backend(args, Edit(site))
        return listed(before).splitlines(), listed(
            rules.after_validation(args, Edit(site), None)
        ).splitlines()

    return Refused(*on_ranks(ask, te=te)[0])
