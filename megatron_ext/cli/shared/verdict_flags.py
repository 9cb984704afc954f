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


def _name(text: str) -> str:
    return text.lstrip("-").replace("-", "_")
