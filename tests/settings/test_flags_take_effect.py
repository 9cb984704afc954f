"""Give each flag about the model or its training another value. The run must change, or be refused."""

import re

import pytest

from tests.support.layouts import MODELS, EngineTrainer
from tests.support.ranks import on_ranks

RUN = "--dirgeo-site none --train-iters 3 --global-batch-size 2 --lr-decay-style cosine --weight-decay 0.5"
OF_A_MODEL = r"(?!moe|mtp|lr|min_lr|adam|.*weight_decay|decoupled|.*seed|.*batch|clip|optimizer|train|split)"
# The model -> the arguments that are tried on it.
MODELS_TRIED = {
    "": ".*",
    "--position-embedding-type learned_absolute": ".*(rope|rotary|position|yarn|mscale)",
    f"{MODELS['MoE']} --moe-layer-freq 1": "moe|.*(activation|glu|relu|bias|ffn)",
    MODELS["latent"]: OF_A_MODEL,
    "--hybrid-layer-pattern *-*- --num-layers 4": OF_A_MODEL,
    MODELS["MTP"]: "mtp",
    MODELS["delta net"]: "linear",
}
# These are followed, but cannot show in the losses of three steps from random weights.
UNSEEN = re.compile("eval_.*|.*_validation.*|start_eval_at_iter|tokenizer_.*|mid_level_dataset_surplus")
# The tiny run has what these ask for anyway, or they give the same numbers in another way.
MET_ANYWAY = re.compile(
    "--(apply-layernorm-1p|add-qkv-bias|calculate-per-token-loss|apply-query-key-layer-scaling|loss-scale"
    "|group-query-attention|max-position-embeddings|no-position-embedding|data-parallel-random-init"
    "|dataloader-type single|allow-ambiguous-pad-tokens|null-tokenizer-eod-id|use-te-activation-func"
    "|no-bias-gelu-fusion|moe-router-load-balancing-type global_aux_loss"
    "|decrease-batch-size-if-needed|position-embedding-type yarn|is-hybrid-model|mtp-use-repeated-layer"
    "|rope-type yarn|rotary-scaling-factor|mscale-all-dim)( |$)"  # YaRN needs a factor above 1
)


def other_values():
    """Each flag that asks for more than speed or logs, with values other than its default."""
    from argparse import ArgumentParser

    from megatron.training.arguments import add_megatron_arguments

    from megatron_ext.training.rules.ignored import is_about_speed_or_logs

    found = []
    for action in add_megatron_arguments(ArgumentParser(add_help=False))._actions:
        if is_about_speed_or_logs(action.dest):
            continue
        if action.nargs == 0:
            values = [""] if action.const != action.default else []
        elif action.choices:
            values = [getattr(each, "name", each) for each in action.choices if each != action.default]
        else:
            values = {int: [2 if action.default != 2 else 3], float: [0.37]}.get(action.type, [])
        found += [(action.dest, f"{action.option_strings[0]} {value}".strip()) for value in values]
    return found


def refused_without_a_launch(arguments, flags):
    """Most are, and a launch for each would take long."""
    import sys

    from megatron.training.arguments import parse_args

    from megatron_ext.settings.unused import REFUSED, why_unused
    from megatron_ext.training.flags import add_flags

    sys.argv = ["pretrain_gpt_dirgeo.py", *arguments]
    given = vars(parse_args(add_flags)) | {"dirgeo_chose_vocab_size": False}
    return {flag for name, flag in flags if name in REFUSED or why_unused(name, given)}


def ignored_flags(train, model):
    tried = MODELS_TRIED[model]
    flags = [
        each
        for each in on_ranks(other_values)[0]
        if re.match(tried, each[0]) and not UNSEEN.fullmatch(each[0])
    ]
    arguments, _ = train.arguments(RUN, model)
    (refused,) = on_ranks(lambda: refused_without_a_launch(arguments, flags))

    def steps(flag):
        log = train.start(RUN, model, flag)[0].wait().log
        return re.findall(r"(?:learning rate|loss|grad norm): +([\d.E+-]+)", log)

    plain, given = steps(""), " ".join(arguments) + " "
    assert len(plain) >= 9
    for _, flag in flags:
        if not (flag in refused or f"{flag} " in given or MET_ANYWAY.match(flag)) and steps(flag) == plain:
            yield flag


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS_TRIED)
def test_no_flag_is_ignored_in_silence(tokens, tmp_path, model):
    assert list(ignored_flags(EngineTrainer(tokens, tmp_path), model)) == []
