"""Turn the names of presets, harness tasks and task files into loaded tasks."""

import difflib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from lm_eval.api.group import Group
from lm_eval.api.task import Task
from lm_eval.tasks import TaskManager
from transformers import PreTrainedTokenizerBase

from ...compat.patching import patched
from ...errors import DirgeoError, summarize
from .jsonl_tasks import JsonLinesTask
from .results import MEAN, Score
from .settings import PLAIN_ACCURACY, PRESETS, RULER_LENGTHS, Settings

JSON_LINES = (".jsonl", ".ndjson", ".json")
YAML = (".yaml", ".yml")
_FILE_READERS = ("json", "csv", "text", "parquet", "arrow")


@dataclass
class Suite:
    tasks: dict[str, Task] = field(default_factory=dict)
    metrics: dict[str, str] = field(default_factory=dict)
    """The metric that is reported for each task."""
    parts: list[Task | Group] = field(default_factory=list)
    """The tasks and groups that the user asked for. Each counts once in the mean."""

    @property
    def groups(self) -> list[Group]:
        return [part for part in self.parts if isinstance(part, Group)]

    def averages(self, scores: Mapping[str, Score]) -> dict[str, dict[str, float]]:
        """Each task's weight in each group, as the harness weighs them, and in the mean."""
        averages = {part.name: _weights(part, scores) for part in self.groups}
        averages[MEAN] = _blend([_weights(part, scores) for part in self.parts], [1] * len(self.parts))
        return {name: w for name, w in averages.items() if all(scores[task].is_fraction for task in w)}


def load_suite(names: Sequence[str | Path], settings: Settings, tokenizer: PreTrainedTokenizerBase) -> Suite:
    """Load the tasks and their data. `tokenizer` measures the prompts of synthetic tasks, such as RULER."""
    shots, suite = _shots(names), Suite()
    with tempfile.TemporaryDirectory() as tokenizer_folder:
        # A copy, because the harness would run the code that lies beside a tokenizer.
        tokenizer.save_pretrained(tokenizer_folder)
        metadata = {"tokenizer": tokenizer_folder, "max_seq_lengths": [settings.ruler_length]}
        manager = _manager(list(shots), settings.include_path, metadata)
        for name, preset_shots in shots.items():
            for part in _load(name, manager, settings):
                suite.parts.append(part)
                for task in part.get_all_tasks() if isinstance(part, Group) else [part]:
                    _add(suite, task, _group_metrics(part), preset_shots, settings)
    if settings.metric and settings.metric not in suite.metrics.values():
        known = sorted({metric for task in suite.tasks.values() for metric in task.aggregation()})
        raise DirgeoError(f"No task has the metric {settings.metric!r}. Choose from {', '.join(known)}.")
    return suite


def _shots(names: Sequence[str | Path]) -> dict[str, int | None]:
    """Return each task, with presets expanded, and the shots that its preset gives it."""
    return {task: n for name in map(str, names) for task, n in PRESETS.get(name, {name: None}).items()}


def _manager(names: list[str], include_path: str | None, metadata: dict[str, Any]) -> TaskManager:
    if not names:
        raise DirgeoError("There is no task to score. Pass at least one.")
    if include_path and not Path(include_path).is_dir():
        raise DirgeoError(f"--include-path {include_path} is not a folder.")
    files = [Path(name) for name in names if Path(name).suffix.lower() in JSON_LINES + YAML]
    if absent := [path for path in files if not path.is_file()]:
        raise DirgeoError(f"The task file {absent[0]} does not exist.")
    by_name = [name for name in names if Path(name) not in files]
    # Indexing the harness's thousands of tasks takes a while, and only a name or a group can refer to them.
    groups = any(path.suffix.lower() in YAML and b"group" in path.read_bytes() for path in files)
    manager = TaskManager(
        include_path=include_path, include_defaults=bool(by_name) or groups, metadata=metadata
    )
    if unknown := [name for name in by_name if name not in manager.task_index]:
        close = difflib.get_close_matches(unknown[0], [*PRESETS, *manager.all_tasks])
        hint = (
            f"Did you mean {' or '.join(close)}?"
            if close
            else ("`lm_eval ls tasks` lists the harness's tasks.")
        )
        raise DirgeoError(f"{unknown[0]!r} is not a preset, harness task, .yaml file or .jsonl file. {hint}")
    return manager


def _load(name: str, manager: TaskManager, settings: Settings) -> list[Task | Group]:
    if Path(name).suffix.lower() in JSON_LINES:
        return [JsonLinesTask(Path(name), settings.answer_cue)]
    try:
        with patched(datasets, load_dataset=partial(_load_dataset, datasets.load_dataset)):
            loaded = manager.load([name])
    except Exception as error:  # a task is arbitrary code and data, and can raise any exception
        cause = f"{type(error).__name__}: {summarize(error)}"
        if isinstance(error, ImportError):
            remedy = "Install the packages that the task needs. For RULER, run pip install 'lm-eval[ruler]'."
        else:
            remedy = "Check its definition. Without internet, pass a local .jsonl or .yaml file to --tasks."
        raise DirgeoError(f"Cannot load the task {name} ({cause}).\n{remedy}") from error
    inner = {child for children in loaded["group_map"].values() for child in children}
    return [part for key, part in (loaded["groups"] | loaded["tasks"]).items() if key not in inner]


def _load_dataset(load: Callable[..., Any], path: str, *args: Any, **options: Any) -> Any:
    """Load a dataset, with no cache for local files. `datasets` checks a file's time, not its content."""
    if path not in _FILE_READERS and not Path(path).is_dir():
        return load(path, *args, **options)
    with tempfile.TemporaryDirectory() as cache:
        return load(path, *args, **options | {"cache_dir": cache, "keep_in_memory": True})


def _add(suite: Suite, task: Task, group_metrics: list[str], shots: int | None, settings: Settings) -> None:
    name = task.task_name
    if name in suite.tasks or name == MEAN:
        raise DirgeoError(f"The name {name!r} would appear twice in the table. Drop or rename one task.")
    if getattr(task, "UNSAFE_CODE", False) and not settings.confirm_run_unsafe_code:
        raise DirgeoError(f"{name} runs code that the model writes. Allow it with --confirm-run-unsafe-code.")
    own_shots = task.get_config("num_fewshot")
    if own_shots != 0:  # a task that sets 0 has its examples in the prompt, and the harness respects that
        task.set_config(
            "num_fewshot", next(n for n in (settings.num_fewshot, shots, own_shots, 0) if n is not None)
        )
    if isinstance(task, JsonLinesTask) and task.config.num_fewshot >= (count := len(task.eval_docs)):
        raise DirgeoError(
            f"{name} has only {count} examples, and the shots for each one must come from the rest. Lower "
            f"--num-fewshot to {count - 1} or less."
        )
    offered = list(task.aggregation())
    usual = ["acc"] if name in PLAIN_ACCURACY else ["acc_norm", "acc"]
    preferred = [settings.metric or "", str(settings.ruler_length), *group_metrics, *usual]
    suite.tasks[name] = task
    suite.metrics[name] = next(metric for metric in (*preferred, *offered) if metric in offered)
    if suite.metrics[name] in map(str, RULER_LENGTHS) and suite.metrics[name] != str(settings.ruler_length):
        raise DirgeoError(f"{name} has no score at {settings.ruler_length} tokens. Change --ruler-length.")


def _group_metrics(part: Task | Group) -> list[str]:
    return [entry.metric for entry in getattr(part, "aggregate_metric_list", None) or ()]


def _weights(part: Task | Group, scores: Mapping[str, Score]) -> dict[str, float]:
    if not isinstance(part, Group):
        return {part.task_name: 1.0}
    names = [task.task_name for task in part.get_all_tasks()]
    by_size = any(entry.weight_by_size for entry in part.aggregate_metric_list or ())
    return _blend([{name: 1.0} for name in names], [scores[name].count if by_size else 1 for name in names])


def _blend(parts: list[dict[str, float]], sizes: list[int]) -> dict[str, float]:
    pairs = zip(parts, sizes, strict=True)
    return {task: weight * size / sum(sizes) for part, size in pairs for task, weight in part.items()}
