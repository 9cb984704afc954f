"""Fetch one micro-batch, and cut it for this rank's tensor, context and pipeline position."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

from megatron.core import mpu
from megatron.core.datasets.data_schedule import get_batch_on_this_rank_for_sequence_packing
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.multi_token_prediction import mtp_on_this_rank
from megatron.core.utils import (
    flatten_batch_for_packed_sequences,
    get_batch_on_this_cp_rank,
    get_batch_on_this_tp_rank,
)
from megatron.training import get_run_config
from megatron.training.config import PretrainConfigContainer
from megatron.training.training import update_seqlen_stats_from_cu_seqlens
from megatron.training.utils import is_first_or_last_pipeline_stage
from torch import Tensor

from .documents import pad_documents, pads_documents

TOKEN_KEYS = ("tokens", "labels", "loss_mask", "attention_mask", "position_ids")
PACKING_KEYS = ("cu_seqlens", "cu_seqlens_padded", "max_seqlen", "local_cp_size", "dynamic_cp_group")


class MicroBatch(NamedTuple):
    """The inputs of one forward pass, in the order in which Megatron's packing scheduler returns them."""

    tokens: Tensor | None = None
    labels: Tensor | None = None
    loss_mask: Tensor | None = None
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None
    packed: PackedSeqParams | None = None
    padding_mask: Tensor | None = None


def allow_packing_in_a_pipeline(args: Namespace) -> None:
    """Make the pipeline stages exchange tensor shapes when micro-batches are packed.

    A packed micro-batch is one long row. Without its shape, later stages would read it as several rows.
    """
    packed = args.sft or args.dataloader_inter_document_masking
    if (
        packed
        and (args.micro_batch_size > 1 or pads_documents(args))
        and args.pipeline_model_parallel_size > 1
    ):
        args.variable_seq_lengths = True


def is_packed(run: PretrainConfigContainer) -> bool:
    return run.data.has_cu_seqlens() or run.model.transformer.sequence_packing_scheduler is not None


def next_batch(
    data: Iterator[dict[str, Any]] | None, vp_stage: int | None, groups: ProcessGroupCollection
) -> MicroBatch:
    run = get_run_config()
    config = run.model.transformer
    has_mtp = mtp_on_this_rank(
        layout=config.pipeline_model_parallel_layout,
        mtp_num_layers=config.mtp_num_layers,
        ignore_virtual=False,
        vp_stage=vp_stage,
        pp_group=groups.pp,
    )
    if config.sequence_packing_scheduler is not None:
        return MicroBatch(
            *get_batch_on_this_rank_for_sequence_packing(
                data,
                vpp_size=config.virtual_pipeline_model_parallel_size,
                mtp_on_this_rank=has_mtp,
                vp_stage=vp_stage,
                dynamic_cp=config.dynamic_context_parallel,
                pg_collection=groups,
                config=config,
            )
        )

    needs_tokens = has_mtp or is_first_or_last_pipeline_stage(vp_stage)
    if not (needs_tokens or run.data.has_cu_seqlens()):
        return MicroBatch()
    batch = flatten_batch_for_packed_sequences(_broadcast_next(data, groups, has_mtp))
    if run.data.use_per_sequence_balancing() and groups.cp.size() > 1:
        return _cut_by_document(batch, groups, vp_stage)
    if not needs_tokens:
        return MicroBatch(packed=_packing(batch))
    batch = get_batch_on_this_cp_rank(
        batch,
        dynamic_cp=config.dynamic_context_parallel,
        cp_group=groups.cp,
        dynamic_cp_group_func=mpu.get_dynamic_data_context_parallel_groups,
        use_contiguous_cp=config.attention_cp_layout == "contiguous" and groups.cp.size() > 1,
    )
    return MicroBatch(**{key: batch[key] for key in TOKEN_KEYS}, packed=_packing(batch))


def _cut_by_document(
    batch: dict[str, Any], groups: ProcessGroupCollection, vp_stage: int | None
) -> MicroBatch:
    config = get_run_config().model.transformer
    batch = get_batch_on_this_cp_rank(pad_documents(batch, config), dynamic_cp=False, cp_group=groups.cp)
    padding = batch["padding_mask"]
    if config.sequence_parallel and not mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage):
        # The model splits this mask only where it embeds the tokens.
        padding = padding.chunk(groups.tp.size(), 1)[groups.tp.rank()]
    packed = replace(cast(PackedSeqParams, _packing(batch)), tokens_per_sample=None)
    return MicroBatch(**{key: batch[key] for key in TOKEN_KEYS}, packed=packed, padding_mask=padding)


def _broadcast_next(
    data: Iterator[dict[str, Any]] | None, groups: ProcessGroupCollection, has_mtp: bool
) -> dict[str, Any]:
    run = get_run_config()
    config = run.model.transformer
    sample = next(data) if data is not None and groups.tp.rank() == 0 else {}
    batch = {
        key: None if sample.get(key) is None else sample[key].cuda(non_blocking=True)
        for key in TOKEN_KEYS + PACKING_KEYS
    }
    return get_batch_on_this_tp_rank(
        batch,
        has_cu_seqlens=run.data.has_cu_seqlens(),
        dynamic_cp=config.dynamic_context_parallel,
        create_attention_mask_in_dataloader=run.data.creates_attention_mask(),
        broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
        broadcast_group=groups.tp,
        cp_size=config.context_parallel_size,
        tp_rank=groups.tp.rank(),
        micro_batch_size=run.train.micro_batch_size,
        seq_length=config.max_seq_length_per_sample,
        mtp_on_this_rank=has_mtp,
        pipeline_model_parallel_size=config.pipeline_model_parallel_size,
        is_pipeline_first_stage=mpu.is_pipeline_first_stage(),
        is_pipeline_last_stage=mpu.is_pipeline_last_stage(),
    )


def _packing(batch: dict[str, Any]) -> PackedSeqParams | None:
    if batch["cu_seqlens"] is None:
        return None
    real = batch["cu_seqlens"][0]
    padded = None if batch["cu_seqlens_padded"] is None else batch["cu_seqlens_padded"][0]
    update_seqlen_stats_from_cu_seqlens(real)
    # Under context parallelism, Transformer Engine needs the padded bounds in cu_seqlens_q and _kv too.
    bounds = real if padded is None else padded
    longest = int(batch["max_seqlen"])
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=bounds,
        cu_seqlens_kv=bounds,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        local_cp_size=None if batch["local_cp_size"] is None else int(batch["local_cp_size"]),
        cp_group=batch["dynamic_cp_group"],
        tokens_per_sample=get_run_config().model.transformer.max_seq_length_per_sample,
    )
