import threading

import numpy as np
import pytest

from podserve.worker import grammars
from tests.support.grammar_walks import EOS, TAGS, Walker

YES_OR_NO = 'start: "yes" | "no"'
TOO_WIDE = 'start: /[bc]/ wide\nwide: "a" | ' + " | ".join(f'"a" "{i}"' for i in range(3000))


@pytest.fixture
def walker(tmp_path):
    return Walker(tmp_path)


def test_the_mask_follows_the_tokens(walker):
    walker.admit(YES_OR_NO)
    assert walker.allowed() == sorted(walker.encode("yn"))
    walker.grammars.advance(0, *walker.encode("n"))
    assert walker.allowed() == walker.encode("o")


def test_a_complete_text_allows_only_its_end_however_often_it_is_asked(walker):
    walker.admit(YES_OR_NO, walker.encode("no"))
    for _ in range(3):
        assert walker.allowed() == [EOS]
        walker.grammars.advance(0, EOS)


def test_slots_with_one_grammar_do_not_share_a_position(walker):
    walker.admit(YES_OR_NO, walker.encode("ye"), slot=1)
    walker.admit(YES_OR_NO, slot=2)
    assert walker.allowed(1) == walker.encode("s")
    assert walker.allowed(2) == sorted(walker.encode("yn"))


def test_rows_beyond_the_tokenizer_are_never_allowed(walker):
    walker.admit("start: /(?s:.*)/")
    assert max(walker.allowed()) == EOS


def test_added_tokens_beyond_the_model_do_no_harm(tmp_path):
    assert Walker(tmp_path, TAGS, vocab_size=EOS + 1).accepts(YES_OR_NO, "yes")


@pytest.mark.parametrize(
    ("grammar", "output", "cause"),
    [
        ("start: missing", "", "missing"),
        (YES_OR_NO, "x", "doesn't satisfy the grammar"),
        (TOO_WIDE, "b", "2000"),
    ],
)
def test_a_failed_matcher_reports_its_cause_and_masks_nothing(walker, grammar, output, cause):
    walker.admit(grammar, walker.encode(output))
    for _ in range(2):
        mask = np.zeros(10, np.int32)
        assert cause in walker.grammars.fill_mask(0, mask)
        assert (mask == -1).all()
        walker.grammars.advance(0, 5)


def test_a_slow_build_holds_up_no_slot_and_cannot_overwrite_its_successor(walker, monkeypatch):
    slow, go, ready = 'start: "slow"', threading.Event(), threading.Semaphore(0)
    build = grammars.LLMatcher

    def gated(vocabulary, grammar, **options):
        if grammar == slow:
            go.wait(300)
        return build(vocabulary, grammar, **options)

    monkeypatch.setattr(grammars, "LLMatcher", gated)
    for slot in range(50):
        walker.grammars.admit(slot, slow, [], ready.release)
    walker.grammars.release(0)
    walker.admit(YES_OR_NO)
    assert not ready.acquire(blocking=False)
    go.set()
    assert all(ready.acquire(timeout=120) for _ in range(49))
    assert walker.allowed(0) == sorted(walker.encode("yn"))
    assert walker.allowed(49) == walker.encode("s")
