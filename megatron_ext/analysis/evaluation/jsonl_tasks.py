"""Turn a JSON Lines file of questions into a task of lm-evaluation-harness."""

import json
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict
from lm_eval.api.task import ConfigurableTask

from ...data.sources import BadRecord, ReadOptions
from ...data.text_files import json_objects
from ...errors import DirgeoError

Example = dict[str, Any]

_LAYOUTS = '{"query": ..., "choices": [...], "gold": 0} or {"context": ..., "continuation": ...}'


class JsonLinesTask(ConfigurableTask):
    """A task from a JSON Lines file. Its texts are passed as columns, so none is read as a template."""

    def __init__(self, path: Path, answer_cue: str | None = None) -> None:
        self._examples = _read(path, answer_cue)
        aggregations = {"acc": "mean"}
        if "choices" in self._examples[0]:
            kind = {"output_type": "multiple_choice", "doc_to_choice": "choices"}
            aggregations["acc_norm"] = "mean"
        else:
            kind = {"output_type": "loglikelihood"}
            aggregations["perplexity"] = "perplexity"
        metrics = [
            {"metric": name, "aggregation": how, "higher_is_better": how == "mean"}
            for name, how in aggregations.items()
        ]
        columns = {"doc_to_text": "prompt", "doc_to_target": "target", "target_delimiter": ""}
        splits = {"test_split": "test", "fewshot_split": "test"}
        super().__init__(config={"task": path.stem, "metric_list": metrics, **kind, **columns, **splits})

    def download(self, *args: object, **kwargs: object) -> None:
        self.dataset = DatasetDict(test=Dataset.from_list(self._examples))


def _read(path: Path, answer_cue: str | None) -> list[Example]:
    examples: list[Example] = []
    with path.open("rb") as file:
        for number, record in json_objects(file, str(path), ReadOptions()):
            try:
                examples.append(_example(record, answer_cue))
                if examples[-1].keys() != examples[0].keys():
                    raise DirgeoError(
                        "this example is a different kind of task from the first one. Keep one kind of "
                        "task per file"
                    )
            except DirgeoError as error:
                raise DirgeoError(f"{path}, line {number}: {error}.") from None
    if not examples:
        raise DirgeoError(f"{path} has no examples. Write one per line: {_LAYOUTS}.")
    return examples


def _example(record: object, answer_cue: str | None) -> Example:
    match record:
        case BadRecord(reason):
            raise DirgeoError(f"{reason}. Save the file as UTF-8, with one JSON object per line")
        case {"query": str(query), "choices": list(choices), "gold": gold}:
            if len(choices) < 2 or not all(isinstance(choice, str) and choice for choice in choices):
                raise DirgeoError("choices must be two or more strings, none of them empty")
            if isinstance(gold, bool) or gold not in range(len(choices)):
                raise DirgeoError(
                    f"gold must be an index from 0 to {len(choices) - 1}, not {json.dumps(gold)}"
                )
            if answer_cue:
                query = query.removesuffix("\n") + "\n" + answer_cue
            return {"prompt": _spaced(query, choices), "choices": choices, "target": int(gold)}
        case {"context": str(context), "continuation": str(continuation)} if continuation:
            return {"prompt": _spaced(context, [continuation]), "target": continuation}
    raise DirgeoError(f"expected {_LAYOUTS}")


def _spaced(prompt: str, answers: list[str]) -> str:
    """Add a space to the prompt, unless white space already separates it from the answers.

    The harness moves that space to the answer, and `acc_norm` does not count it in the answer's length.
    """
    apart = not prompt or prompt[-1].isspace() or all(answer[0].isspace() for answer in answers)
    return prompt if apart else prompt + " "
