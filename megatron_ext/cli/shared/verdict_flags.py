"""Add the flags that `ab` and `compare` share."""

import argparse


def add_verdict_flags(parser: argparse.ArgumentParser) -> None:
    about = (
        "an arm's known extra step time, in place of the measured one: 1.2%% for every arm, "
        "ARM=1.2%% for one, "
        "or the JSON file of `dirgeo qualify`; may be repeated"
    )
    parser.add_argument("--overhead", action="append", default=[], metavar="SHARE", help=about)
    about = "a setting whose differences do not matter, such as data_path after a move; may be repeated"
    parser.add_argument(
        "--ignore-setting", action="append", default=[], type=_name, metavar="NAME", help=about
    )
    about = (
        "the run that a ladder forecasts: PARAMETERS:TOKENS such as 7B:140B, FLOPs, or a multiple of the "
        "largest size's compute (default: 10x)"
    )
    parser.add_argument("--target", metavar="SIZE", help=about)


def _name(text: str) -> str:
    return text.lstrip("-").replace("-", "_")
