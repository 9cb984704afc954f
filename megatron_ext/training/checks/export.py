"""Predict before step 1 how `dirgeo export` will export the run, with the same code that the export uses."""

from argparse import Namespace

import yaml
from megatron.training.config import PretrainConfigContainer
from megatron.training.config.yaml_utils import safe_yaml_representers

from ...checkpoints.origin import Origin
from ...errors import DirgeoError
from ...geometry.edit import Edit
from ...matching.choice import match_family
from ...matching.obstacles import NotExportableError, fsdp_obstacle
from ...matching.patterns import edit_of_gpt
from ...matching.saved_settings import SavedSettings
from ...matching.tokenizer import as_trained, find_tokenizer, tokens_without_rows


def export_forecast(
    args: Namespace, run: PretrainConfigContainer, edit: Edit, origin: Origin | None
) -> tuple[str | None, str]:
    """Return the family's name, and one line that reports the family or the flags that prevent an export."""
    with safe_yaml_representers():  # through the same text that a checkpoint will hold
        model_config = yaml.safe_load(yaml.safe_dump(run.to_dict()["model"]))
    if obstacle := fsdp_obstacle(vars(args)):
        remedy = "Use --use-distributed-optimizer or --deepspeed in its place."
        return None, f"export: NOT POSSIBLE: {obstacle}. {remedy}"
    is_readable = args.ckpt_format in ("torch_dist", "fsdp_dtensor")
    conditions = [] if is_readable else ["once the checkpoint is converted to torch_dist"]
    try:
        tokenizer = as_trained(find_tokenizer(vars(args), None), vars(args))[0]
    except DirgeoError:
        tokenizer = None
        conditions.append("if you pass the tokenizer to the export in Hugging Face's form (--tokenizer)")
    try:
        if tokenizer and args.padded_vocab_size and tokens_without_rows(tokenizer, args.padded_vocab_size):
            conditions.append("but the tokenizer's last added tokens have no rows in the embedding")
        match = match_family(
            SavedSettings(vars(args), model_config),
            vocab_size=1,  # Megatron has not counted it yet, and the choice of family does not depend on it
            stock_tokenizer=tokenizer if edit.is_none else None,
            preferred=origin.model_type if origin else None,
            unedited=edit.is_none,
        )
        edit_of_gpt(edit, vars(args))
    except NotExportableError as error:
        return None, f"export: NOT POSSIBLE: {error.obstacle}. See docs/reference/families.md."
    line = ", ".join([f"export: as {match.family.name}", *conditions])
    own_code = f". It will carry its own code: {match.obstacle}." if match.obstacle else ""
    return match.family.name, line + own_code
