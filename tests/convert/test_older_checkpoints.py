"""Checkpoints of other formats and of older releases export, and the advice about them works."""

import re
import shlex

import pytest

from megatron_ext import DirgeoError
from megatron_ext.settings.retired import RETIRED
from megatron_ext.settings.table import SETTINGS
from tests.convert.conversions import (
    FAMILIES,
    LAST,
    LATENT,
    YARN,
    change_arguments,
    distance,
    export,
    logits_in_training,
    save_checkpoint,
)

# Those that are on by default, as a run of Megatron 0.12 or 0.16 saved them.
OLD_DEFAULTS = {
    **dict.fromkeys(("async_tensor_model_parallel_allreduce", "scatter_gather_tensors_in_pipeline"), True),
    "enable_gloo_process_groups": True,
    "indexer_batch_size": 128,
    "indexer_log_interval": 1000,
    "query_in_block_prob": 0.1,
    "retriever_seq_length": 256,
    "retro_encoder_layers": 2,
    "retro_attention_gate": 1,
    "retro_num_neighbors": 2,
    "retro_verify_neighbor_count": True,
    "inference_max_batch_size": 8,
    "inference_dynamic_batching_buffer_guaranteed_fraction": 0.2,
    "grpo_default_temperature": 1.0,
    "langrl_inference_server_type": "inplace_megatron",
    "export_model_type": "GPTModel",
    "export_real_quant_cfg": "None",
    "finetune_data_split": "train",
    "cuda_graph_scope": "full",
    "moe_token_dispatcher_type": "alltoall_seq",
    "use_legacy_models": False,
}


def test_the_defaults_of_older_releases_draw_no_warning(checkpoint, tmp_path):
    change_arguments(checkpoint / LAST, **OLD_DEFAULTS)
    assert [note for note in export(checkpoint, tmp_path / "out").notes if "no tokenizer" not in note] == []
    assert not RETIRED.keys() & SETTINGS.keys()


@pytest.mark.parametrize("place", ["elsewhere", pytest.param("run", marks=pytest.mark.slow)])
def test_the_advice_to_convert_works_as_it_is_printed(train, tmp_path, place):
    run, converted = tmp_path / "the run", tmp_path / f"the {place}"
    flags = FAMILIES["llama"], "--dirgeo-site value-full --ckpt-format torch"
    result = save_checkpoint(train, run, *flags, inspect=logits_in_training)
    assert "export: as Llama, once the checkpoint is converted" in result.log
    with pytest.raises(DirgeoError, match="Then export FOLDER") as refusal:
        export(run, tmp_path / "out")
    (advice,) = re.findall(r"its own flags and (.*)FOLDER\. ", str(refusal.value))
    save_checkpoint(train, run, *flags, advice + shlex.quote(str(converted)))
    assert not export(converted, tmp_path / "out").edit.is_none
    assert distance(tmp_path / "out", result.values[0]) < 1e-4


def test_latent_attention_of_an_older_release(train, tmp_path):
    flags = LATENT, YARN, "--dirgeo-no-query-norm"
    result = save_checkpoint(train, tmp_path / "run", *flags, inspect=logits_in_training)
    # Those releases had no query norm, and no flag for that.
    change_arguments(folder := tmp_path / "run/iter_0000001", drop=["dirgeo_no_query_norm", "rope_type"])
    export(folder, tmp_path / "out")
    assert distance(tmp_path / "out", result.values[0]) < 1e-4
    change_arguments(folder, drop=["original_max_position_embeddings"])
    with pytest.raises(DirgeoError, match="without original_max_position_embeddings"):
        export(folder, tmp_path / "again")
