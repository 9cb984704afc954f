"""Megatron opens its data only after it has built the model and loaded the checkpoint."""

from pathlib import Path

from megatron.training.config.dataset_config import DataConfig

from ..geometry.errors import DirgeoError


def check_data_paths(data: DataConfig) -> None:
    if (
        data.is_sft()
        or data.yields_unpacked_samples()
        or getattr(data.dataset, "varlen_sbhd_validation", False)
    ):
        return  # these read JSON, not an indexed dataset
    blends = [data.dataset.blend, *(data.dataset.blend_per_split or ())]
    prefixes = [prefix for blend in blends if blend for prefix in blend[0] if "://" not in prefix]
    # The first and last catch a mistyped folder, without thousands of ranks each looking up a whole blend.
    for prefix in prefixes[:1] + prefixes[-1:]:
        for path in (Path(f"{prefix}.idx"), Path(f"{prefix}.bin")):
            if not path.exists():
                raise DirgeoError(
                    f"{path} does not exist. A data path is a prefix without .bin or .idx, such as "
                    "corpus_text_document; `dirgeo preprocess` prints it."
                )
