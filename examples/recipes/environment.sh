# shellcheck shell=bash
# shellcheck disable=SC2034  # the scripts that source this use them
# Shell helpers for the recipes and the jobs. They need bash 4.4.
set -euo pipefail

ROOT=$(CDPATH='' cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)
DEFAULT_TOKENIZER=openai-community/gpt2
TOKENIZER_RECORD=tokenizer.txt

note() {
  printf 'dirgeo: %s\n' "$*" >&2
}

fail() {
  note "$@"
  exit 1
}

# Usage: is_on VARIABLE
is_on() {
  [[ ${!1:-0} != 0 ]]
}

# Usage: split_words ARRAY TEXT. Quotes in TEXT work as on a command line.
split_words() {
  eval "$1=($2)"
}

# Prints its arguments as a line that a shell reads back unchanged.
quote() {
  local line
  printf -v line '%q ' "$@"
  printf '%s\n' "${line% }"
}

# The launch script imports this checkout's code, so the dirgeo command must too, even in an older image.
use_dirgeo() {
  command -v dirgeo >/dev/null || PATH=$ROOT/.venv/bin:$PATH
  command -v dirgeo >/dev/null || fail "dirgeo is not installed. Run 'make setup' in $ROOT, or use the container."
  export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
}
