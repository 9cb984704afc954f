"""Answer each line of JSON with what a new vLLM engine makes of it. This runs in vLLM's environment."""

import json
import os
import signal
import sys
import traceback
from importlib.util import find_spec

from vllm import LLM, SamplingParams
from vllm.plugins import load_general_plugins


def run(folder, prompt, options, variables):
    os.environ.update(variables)
    engine = LLM(folder, trust_remote_code=True, skip_tokenizer_init=True, **options)
    results = []
    # The second pass finds the prompt in the prefix cache, which asking for its log-probabilities bypasses.
    for of_prompt in (0, None):
        sampling = SamplingParams(
            temperature=0, max_tokens=3, ignore_eos=True, logprobs=0, prompt_logprobs=of_prompt
        )
        (result,) = engine.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
        ids = [*prompt, *result.outputs[0].token_ids]
        steps = [*(result.prompt_logprobs or [None])[1:], *result.outputs[0].logprobs]
        logprobs = [step[token].logprob for step, token in zip(steps, ids[-len(steps) :], strict=True)]
        results.append({"ids": ids, "logprobs": logprobs, "cached": result.num_cached_tokens})
    engine.llm_engine.engine_core.shutdown()
    return results


def main():
    assert find_spec("megatron_ext") is None
    load_general_plugins()
    with os.fdopen(int(sys.argv[1]), "w") as answers:
        for line in sys.stdin:
            if os.fork() == 0:  # so that vLLM is imported once
                signal.alarm(600)
                try:
                    answer = run(**json.loads(line))
                except Exception:
                    answer = traceback.format_exc()
                print(json.dumps(answer), file=answers, flush=True)
                os._exit(0)
            if os.wait()[1]:
                print(json.dumps("the engine's process died"), file=answers, flush=True)


if __name__ == "__main__":  # vLLM's workers import this file too
    main()
