"""Read one column of a Parquet file or a Hugging Face dataset, a few rows at a time."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import DirgeoError, explaining
from .sources import HubDataset, LocalInput, ReadOptions, Record, missing_key

_ROWS_AT_ONCE = 256


def parquet_records(file: io.BufferedReader, name: str, options: ReadOptions) -> Iterator[Record]:
    import pyarrow.parquet

    with explaining(f"Cannot read {name}", "Check that it is a complete Parquet file."):
        # Without a buffer size, pyarrow loads a row group at once, and that can be the whole file.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        _require_column(name, options.key, table.schema_arrow.names)
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=[options.key], use_threads=False)
        yield from enumerate((value for batch in batches for value in batch.column(0).to_pylist()), 1)


def dataset_records(source: HubDataset | LocalInput, options: ReadOptions) -> Iterator[Record]:
    import datasets

    with explaining(f"Cannot read {source}", "Check its name, its --dataset-config and your access to it."):
        if isinstance(source, HubDataset):
            dataset = datasets.load_dataset(source.name, source.config, streaming=True)
        else:
            dataset = datasets.load_from_disk(str(source.path), keep_in_memory=False)
        dataset = _chosen_split(dataset, str(source), options.split)
        if dataset.column_names is not None:  # a stream may not know its columns before it is read
            _require_column(str(source), options.key, dataset.column_names)
            dataset = dataset.select_columns([options.key])
        yield from enumerate(_column(dataset.with_format(None), str(source), options.key), 1)


def _column(dataset: Any, name: str, key: str) -> Iterator[object]:
    for batch in dataset.iter(_ROWS_AT_ONCE):
        _require_column(name, key, batch)
        yield from batch[key]


def _chosen_split(dataset: Any, name: str, split: str | None) -> Any:
    if not isinstance(dataset, dict):
        if split is not None:
            raise DirgeoError(f"{name} was saved without splits. Leave out --dataset-split.")
        return dataset
    split = split or "train"
    if split not in dataset:
        raise DirgeoError(
            f"{name} has no split {split!r}. Pass --dataset-split with one of: {', '.join(dataset)}."
        )
    return dataset[split]


def _require_column(name: str, key: str, columns: Iterable[str]) -> None:
    if key not in columns:
        raise DirgeoError(f"{name}: {missing_key(key, columns)}.")
