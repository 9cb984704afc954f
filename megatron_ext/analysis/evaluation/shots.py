"""Keep an example's own question and answer out of the shots in its prompt."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lm_eval.api.task import Task

from ...errors import DirgeoError

type Doc = dict[str, Any]


class _Solved(NamedTuple):
    question: str
    answers: set[str]


def keep_answers_out_of_shots(task: Task) -> None:
    """Replace each shot that reveals the answer. All other shots stay as the harness drew them.

    The harness excludes an example from its own shots only if the task takes its shots from the test split.
    Even then, it excludes only an exact copy of the record.
    """
    if not (task.config.num_fewshot and hasattr(task, "sampler")):
        return  # a task of the harness's older kind has no sampler, and leaves its own example out
    draw, build_prompt = task.sampler.sample, task.fewshot_context
    known: dict[int, tuple[Doc, _Solved]] = {}  # holding each shot keeps its id from being reused

    def solved(shot: Doc) -> _Solved:
        if id(shot) not in known:
            known[id(shot)] = shot, _solved(task, shot, task.fewshot_cfg)
        return known[id(shot)][1]

    def fewshot_context(doc: Doc, *args: Any, **kwargs: Any) -> Any:
        own = _solved(task, doc, task.config)

        def is_safe(shot: Doc) -> bool:
            question, answers = solved(shot)
            return shot != doc and not (question == own.question and answers & own.answers)

        def sample(*args: Any, **kwargs: Any) -> Sequence[Doc]:
            drawn = draw(*args, **kwargs)
            spare = (shot for shot in task.sampler.df if shot not in drawn and is_safe(shot))
            shots = [shot if is_safe(shot) else next(spare, None) for shot in drawn]
            if None in shots:
                raise DirgeoError(
                    f"fewer than {len(drawn)} shots remain after dropping those that reveal the answer to "
                    "the question being scored"
                )
            return shots  # type: ignore[return-value]

        task.sampler.sample = sample
        return build_prompt(doc, *args, **kwargs)

    task.fewshot_context = fewshot_context


def _solved(task: Task, doc: Doc, templates: Any) -> _Solved:
    """Render an example as a prompt shows it. A task may have other templates for its shots."""
    is_own = templates is task.config

    def render(part: str) -> Any:
        return getattr(task, part)(doc, *(() if is_own else (getattr(templates, part),)))

    question, target = render("doc_to_text"), render("doc_to_target")
    choices = render("doc_to_choice") if templates.doc_to_choice else None
    if task.multiple_input:  # as in WinoGrande, the choices are questions that share one answer
        question, choices = choices[question], None  # type: ignore[index]
    answers = target if isinstance(target, list) else [target]
    if choices:
        answers = [choices[x] if isinstance(x, int) and x in range(len(choices)) else x for x in answers]
    return _Solved(_plain(question), set(map(_plain, answers)))


def _plain(text: object) -> str:
    return " ".join(str(text).split())
