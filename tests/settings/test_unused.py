"""Walk Megatron's whole parser: each flag is read by training code, refused, or named as ignored."""

import ast
import re
from collections import defaultdict
from fnmatch import filter as matching
from importlib.util import find_spec
from pathlib import Path

import pytest

from megatron_ext.settings.foreign import NEEDLESS, REPLACED, TRANSLATED
from megatron_ext.settings.unused import REFUSED, UNUSED, why_unused
from tests.support.ranks import on_ranks

# Code that pretraining a GPT never runs, and the parser itself.
ELSEWHERE = re.compile(
    r"core/(inference|export|resharding|post_training)/|core/models/(bert|T5|vision|multimodal|mimo|audio)/"
    r"|core/datasets/(bert|t5|masked|multimodal)|training/models/(bert|t5|llava|mimo)"
    r"|training/config/(rl|inference)_config|training/(yaml_)?arguments"
)
# Megatron's validation turns these into other arguments, or our launch acts on them.
CONVERTED = """
    ckpt_fully_parallel_load cuda_graph_scope_deprecated disable_msc_deprecated enable_msc encoder_num_layers
    grad_reduce_in_bf16 no_load_rng num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
    no_load_optim recompute_activations use_checkpoint_args use_rotary_position_embeddings
""".split()  # noqa: SIM905
# These reach a config's field without their prefix.
PREFIXES = re.compile("^(muon|triton_autotune|logits_save|logits_load)_")


@pytest.fixture(scope="module")
def flags():
    """Each flag of the launch script -> its argument."""

    def walk():
        from argparse import ArgumentParser

        from megatron.training.arguments import add_megatron_arguments

        parser = add_megatron_arguments(ArgumentParser(add_help=False))
        return {flag: action.dest for flag, action in parser._option_string_actions.items()}

    return on_ranks(walk)[0]


def names_read_in_training():
    (folder,) = find_spec("megatron").submodule_search_locations
    names = set()
    for path in Path(folder).rglob("*.py"):
        if not ELSEWHERE.match(str(path.relative_to(folder))):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                    names.add(node.attr)
                elif isinstance(node, ast.arg):
                    names.add(f"parameter {node.arg}")
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    names.add(node.value)
    return names


def is_always_named(name):
    """Even in a run that has every feature on."""
    conditional = (unused for unused in UNUSED if unused.unless)
    reasons = {unused.reason for unused in conditional} | {None}
    with_everything = defaultdict(lambda: True)
    reason = why_unused(name, with_everything)
    return reason not in reasons and not reason.startswith("only read with")


def test_each_flag_is_honoured_refused_or_named(flags):
    read = names_read_in_training()
    assert "rotary_base" in read and not {"openai_gelu", "grpo_kl_beta"} & read

    def is_honoured(flag, name):
        short = PREFIXES.sub("", name)
        as_option = short != name and (short in read or f"parameter {short}" in read)
        return name in read or as_option or name in CONVERTED or flag in TRANSLATED

    silent = {
        flag
        for flag, name in flags.items()
        if not (is_honoured(flag, name) or name in REFUSED or is_always_named(name))
    }
    assert len(flags) > 900 and not silent, sorted(silent)


def test_the_lists_name_only_what_megatron_has(flags):
    names = set(flags.values())
    patterns = [pattern for unused in UNUSED for pattern in unused.names.split()]
    assert [pattern for pattern in (*patterns, *REFUSED, *CONVERTED) if not matching(names, pattern)] == []
    advised = {
        word for text in (*TRANSLATED.values(), *REPLACED.values()) for word in re.findall(r"--[\w-]+", text)
    }
    assert advised - flags.keys() == {"--deepspeed"}
    hidden = {key for key in (*TRANSLATED, *NEEDLESS, *REPLACED) if key in flags}
    assert hidden == {"--batch-size", "--warmup", "--model-parallel-size", "--checkpoint-activations"}


def test_every_flag_that_a_warning_advises_exists_and_is_accepted(flags):
    """In a run with nothing on, and in one with latent attention, which refuses other kinds of positions."""
    wrong = set()
    for given in {}, {"multi_latent_attention": True}, {"multi_latent_attention": True, "rope_type": "rope"}:
        arguments = defaultdict(lambda: None, given)
        for name in set(flags.values()):
            reason = why_unused(name, arguments) or ""
            for flag in re.findall(r"--[\w-]+", reason):
                if (
                    flag not in flags
                    or flags[flag] in REFUSED
                    or (given and flag == "--position-embedding-type")
                ):
                    wrong.add(reason)
    assert not wrong
