"""Which drafts are proposed, and when none are. The simulation checks what becomes of them."""

from array import array
from random import Random

import pytest

from podserve.scheduler.config import DraftModelConfig, NgramConfig
from podserve.scheduler.speculation.ngram import NgramProposer, ngram_draft
from tests.support.simulation import Simulation
from tests.support.standin_model import VOCABULARY, StandInModel, expected_answer, make_shapes


def plain_draft(tokens, shortest, longest, length):
    for size in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * length)[:length]
    return []


def test_a_draft_follows_the_last_occurrence_of_the_longest_ngram():
    random, found = Random(0), 0
    for _ in range(2000):
        # The bytes of these tokens also match across their borders.
        tokens = random.choices([0, 1, 1 << 8, 1 << 16, 1 << 24], k=random.randint(1, 30))
        shortest = random.randint(1, 3)
        config = NgramConfig(4, shortest, shortest + random.randrange(4))
        expected = plain_draft(tokens, config.lookup_min, config.lookup_max, 4)
        assert ngram_draft(array("I", tokens), config, 4) == expected
        found += bool(expected)
    assert 500 < found < 1900


def decode(monkeypatch, sequences, are_right, **sampling):
    """The number of steps, and of those with drafts, until each sequence has 200 tokens."""
    shapes = make_shapes(seqs=16, page_size=16)
    simulation = Simulation(shapes, speculation=NgramConfig(15, 2, 5))
    clients = [simulation.submit([n], 200, sampling=sampling) for n in range(sequences)]
    answers = {client.request.id: expected_answer(client.request).tokens for client in clients}

    def draft(self, running, length):
        true = answers[running.sequence.id][len(running.sequence.tokens) - 1 :][:length]
        return true if are_right else [VOCABULARY] * length

    monkeypatch.setattr(NgramProposer, "draft", draft)
    simulation.finish()
    steps = [step for _, step in simulation.steps if step.decode_slots]
    return len(steps), sum(bool(step.draft_tokens) for step in steps)


def test_right_drafts_grow_to_a_page_a_step(monkeypatch):
    steps, _ = decode(monkeypatch, 1, are_right=True)
    assert 200 / 16 < steps < 22


def test_wrong_drafts_never_reach_a_device(monkeypatch):
    assert decode(monkeypatch, 1, are_right=False) == (199, 0)


@pytest.mark.parametrize(
    ("sequences", "sampling"),
    [(13, {}), (1, {"grammar": "some"}), (1, {"repetition_penalty": 1.1})],
    ids=["a full batch", "a grammar", "a penalty"],
)
def test_no_drafts_are_made_for(monkeypatch, sequences, sampling):
    assert decode(monkeypatch, sequences, are_right=True, **sampling) == (199, 0)


def with_draft_model(monkeypatch, errors, cost=0.1):
    monkeypatch.setattr(StandInModel, "draft_errors", errors)
    shapes = make_shapes(seqs=16, page_size=16, context=512)
    return Simulation(shapes, speculation=DraftModelConfig(7, cost))


def draft_model_work(simulation):
    """The steps that decoded, the tokens that the draft model was given, and those that it drew."""
    steps = [step for _, step in simulation.steps if step.decode_slots]
    given = sum(len(chunk.tokens) for step in steps for chunk in step.draft_chunks)
    return len(steps), given, sum(sum(step.draft_lengths) for step in steps)


def test_a_good_draft_model_saves_most_steps_after_catching_up_in_chunks(monkeypatch):
    simulation = with_draft_model(monkeypatch, errors=0)
    simulation.submit(list(range(150)), 200)
    simulation.finish()
    steps, given, _ = draft_model_work(simulation)
    assert steps < 45
    assert 150 < given <= 150 + 2 * steps


def test_a_bad_draft_model_is_only_tried_now_and_then(monkeypatch):
    simulation = with_draft_model(monkeypatch, errors=1)
    simulation.submit([1], 400)
    simulation.finish()
    drafting = [number for number, (_, step) in enumerate(simulation.steps) if step.draft_chunks]
    assert len(drafting) < 50
    assert drafting[-1] > 300


@pytest.mark.parametrize(
    ("sequences", "prompt", "tokens", "cost"),
    [(13, 1, 50, 0.1), (1, 1, 50, 0.9), (1, 400, 8, 0.1)],
    ids=["a full batch", "a model as large", "a short answer to a long prompt"],
)
def test_a_draft_model_is_not_run_for(monkeypatch, sequences, prompt, tokens, cost):
    simulation = with_draft_model(monkeypatch, 0, cost)
    for number in range(sequences):
        simulation.submit([number] * prompt, tokens)
    simulation.finish()
    assert draft_model_work(simulation)[1:] == (0, 0)


def test_a_draft_model_does_not_compute_a_cached_prefix_again(monkeypatch):
    simulation, first_positions = with_draft_model(monkeypatch, errors=0), []
    for last in (1, 2):
        simulation.steps.clear()
        simulation.submit([*range(100), last], 50)
        simulation.finish()
        chunks = [chunk for _, step in simulation.steps for chunk in step.draft_chunks]
        first_positions.append(chunks[0].position)
    assert first_positions == [0, 96]
