import math

import pytest
import torch
from tokenizers.processors import TemplateProcessing

from megatron_ext import DirgeoError
from megatron_ext.analysis import text as text_module
from megatron_ext.analysis.passes import Running, TextPasses
from megatron_ext.analysis.text import Corpus, Reader
from megatron_ext.data.documents import HubDataset
from tests.analysis.workshop import CONTEXT, DOCUMENTS, START, passes, prose
from tests.support.hf_models import byte_tokenizer, tiny_model


def reader(tokenizer=None, context=CONTEXT, **changes):
    return Reader(tokenizer or byte_tokenizer(), tiny_model("llama", **changes).config, context)


def test_the_default_text_scores_as_in_the_harness(tmp_path, monkeypatch):
    import datasets
    from lm_eval.api.instance import Instance
    from lm_eval.api.metrics import weighted_perplexity
    from lm_eval.models import huggingface
    from lm_eval.tasks.wikitext.preprocess_wikitext import process_results, wikitext_detokenizer

    pages = [{"page": f" = Title = \n {text} , a well @-@ known ( one ) . \n"} for text in DOCUMENTS]
    datasets.DatasetDict(test=datasets.Dataset.from_list(pages)).save_to_disk(tmp_path / "pages")
    monkeypatch.setattr(text_module, "WIKITEXT", HubDataset(str(tmp_path / "pages")))
    model = tiny_model("llama")
    harness = huggingface.HFLM(model, tokenizer=byte_tokenizer(), max_length=CONTEXT)
    requests = [Instance("loglikelihood_rolling", page, (wikitext_detokenizer(page),), 0) for page in pages]
    scored = zip(pages, harness.loglikelihood_rolling(requests, disable_tqdm=True), strict=True)
    expected = weighted_perplexity([process_results(page, [x])["word_perplexity"] for page, x in scored])

    result = TextPasses(reader().text(text_module.wikitext(), 1000), 4).perplexity(model)
    assert math.log(result.word_perplexity) == pytest.approx(math.log(expected), rel=1e-6)


def test_a_default_text_that_cannot_be_read_names_the_way_out(tmp_path, monkeypatch):
    (tmp_path / "state.json").write_text("not a dataset")
    monkeypatch.setattr(text_module, "C4", HubDataset(str(tmp_path)))
    with pytest.raises(DirgeoError, match="Pass your own files with --calibration"):
        reader().packed(text_module.c4(), 2)


def test_padding_and_batching_change_nothing():
    model = tiny_model("gemma3_text")
    assert passes(model, 1).perplexity(model).loss == pytest.approx(passes(model, 9).perplexity(model).loss)


@pytest.mark.parametrize(("limit", "whole"), [(5, False), (41, False), (81, False), (82, True), (83, True)])
def test_each_token_up_to_the_limit_is_predicted_once(limit, whole):
    text = reader().text(Corpus("prose", DOCUMENTS), limit)
    predicted = torch.cat([targets[targets >= 0] for _, targets in text.windows])
    assert byte_tokenizer().decode(predicted) == "".join(DOCUMENTS)[:limit]
    assert (text.tokens, text.whole) == (min(limit, 82), whole)


def test_a_cut_document_counts_only_the_words_that_were_read():
    assert reader().text(Corpus("words", ["one two " * 9000]), 7).words == 2


def test_every_window_begins_with_bos_where_the_tokenizer_adds_one():
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<end>"
    corpus = Corpus("prose", [prose(40)])
    assert [inputs[0] == START for inputs, _ in reader(tokenizer).text(corpus, 99).windows] == [1, 0, 0]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<end> $A", special_tokens=[("<end>", START)]
    )
    assert [inputs[0] for inputs, _ in reader(tokenizer).text(corpus, 99).windows] == [START] * 3
    assert reader(tokenizer).packed(corpus, 2)[:, 0].tolist() == [START] * 2
    assert reader(tokenizer).prompt("ab")[0] == START


def test_calibration_windows_are_full():
    for count, expected in (2, 2), (99, 5):
        windows = reader().packed(Corpus("prose", DOCUMENTS), count)
        assert windows.shape == (expected, CONTEXT)
        assert "<end>".join(["", *DOCUMENTS]).startswith(byte_tokenizer().decode(windows.flatten()))
    with pytest.raises(DirgeoError, match="too few for a window"):
        reader().packed(Corpus("prose", ["short"]), 2)


def test_a_text_that_the_model_cannot_read_is_refused():
    with pytest.raises(DirgeoError, match="between 2 and 8, the model's context"):
        reader(max_position_embeddings=8)
    with pytest.raises(DirgeoError, match="no document of two tokens"):
        reader().text(Corpus("prose", ["a", "b"]), 99)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["new"])
    with pytest.raises(DirgeoError, match="gives token id 257"):
        reader(tokenizer).text(Corpus("prose", ["a new token"]), 99)


def test_running_statistics_ignore_what_is_not_counted():
    generator = torch.Generator().manual_seed(0)
    values, counted = torch.rand(6, 5, 2, generator=generator), torch.rand(6, 5, 2, generator=generator) > 0.3
    counted[..., 1] = False
    running = Running()
    for batch in zip(values.masked_fill(~counted, math.nan).split(4), counted.split(4), strict=True):
        running.add(*batch)
    assert running.mean == [pytest.approx(values[counted].mean().item()), None]
    assert running.deviation == [pytest.approx(values[counted].std(correction=0).item(), rel=1e-4), None]
