"""Pretrain one of Megatron-Bridge's recipes with the edit.

    torchrun --nproc-per-node 8 examples/megatron_bridge.py
    dirgeo export nemo_experiments/default/checkpoints exported

Set the recipe's data and tokenizer as you do without the edit.
"""

from megatron.bridge.recipes.qwen.qwen3 import qwen3_600m_pretrain_config
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

from megatron_ext import Edit
from megatron_ext.mcore import edit_recipe

if __name__ == "__main__":
    pretrain(edit_recipe(qwen3_600m_pretrain_config(), Edit("value-full")), forward_step)
