#!/usr/bin/env bash
# Download one of the paper's corpora, and tokenize it into the folder DATA_PATH, a shard a file.
# Run it again after a failure: it keeps what is done. Extra arguments go to `dirgeo preprocess`.
# shellcheck source=examples/recipes/environment.sh
source "$(dirname -- "$0")/environment.sh"

case ${1:-} in
  openwebtext) repository=Skylion007/openwebtext folder=plain_text ;;
  fineweb) repository=HuggingFaceFW/fineweb folder=sample/100BT ;;
  *) fail "Usage: DATA_PATH=FOLDER $0 openwebtext|fineweb [FLAG...]" ;;
esac
shift
[[ ${DATA_PATH:-} ]] || fail "Set DATA_PATH to the folder to make."
target=${DATA_PATH%/}
[[ ! -e $target ]] || fail "$target exists. Train on it, or choose another DATA_PATH."
: "${TOKENIZER:=$DEFAULT_TOKENIZER}" "${DOWNLOAD_DIR:=$target.download}"
# The recipes read the record from other folders.
[[ ! -d $TOKENIZER ]] || TOKENIZER=$(realpath -- "$TOKENIZER")
use_dirgeo

# The folder gets its name at the end, so that no run can start on a part of the corpus.
partial=$target.partial
record=$partial/$TOKENIZER_RECORD
[[ ! -e $record || $(<"$record") == "$TOKENIZER" ]] ||
  fail "$partial was begun with the tokenizer $(<"$record"). Set TOKENIZER to that, or delete the folder."

hf download "$repository" --repo-type dataset --include "$folder/*.parquet" --local-dir "$DOWNLOAD_DIR"

shopt -s nullglob
files=("$DOWNLOAD_DIR/$folder"/*.parquet)
((${#files[@]})) || fail "$repository gave no $folder/*.parquet. Tokenize your own copy with 'dirgeo preprocess'."
mkdir -p -- "$partial"
printf '%s\n' "$TOKENIZER" >"$record"
for i in "${!files[@]}"; do
  prefix=$partial/$(basename -- "${files[i]}" .parquet)
  [[ ! -e ${prefix}_text_document.idx || ! -e ${prefix}_text_document.bin ]] || continue
  note "Shard $((i + 1)) of ${#files[@]}"
  # Its closing advice names a path that is about to change.
  dirgeo preprocess --input "${files[i]}" --tokenizer "$TOKENIZER" --output-prefix "$prefix" --overwrite "$@" |
    sed '/^Each document/,$d'
done
mv -T -- "$partial" "$target"
note "Train with DATA_PATH=$(quote "$target"). $DOWNLOAD_DIR is no longer needed."
