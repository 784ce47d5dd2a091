"""The parser of packing marks, on seeded batches that are made from known sequences."""

import itertools
import random

import pytest
import torch

from hub_kernels.packing import Packing, find_packing

from .harness import on_side_stream, one_thread  # noqa: F401 (one is a fixture)

NAMES = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seqlens")
MIXES = [mix for size in (1, 2, 4) for mix in itertools.combinations(NAMES, size)]


def draw(seed, *, holes=True):
    """The number of each token's sequence, with -1 for padding, each token's place in it, and all marks."""
    rng = random.Random(seed)
    batch, length, padding = rng.randint(1, 3), rng.randint(2, 12), rng.choice([0, 0.3])
    base, rate = rng.choice([0, 2]), rng.choice([0, 0.3, 0.8])
    numbers, places, positions, names, bounds = [], [], [], [], []
    for _ in range(batch):
        number, count, name, past = 0, 0, rng.randint(-3, 3), rng.choice([0, 50])
        bounds.append(len(numbers))
        for _ in range(length):
            if rng.random() < padding:
                (
                    numbers.append(-1),
                    places.append(0),
                    positions.append(rng.randint(0, 3)),
                    names.append(rng.randint(-1, 3)),
                )
                continue
            if count and (rng.random() < rate or (not holes and numbers[-1] < 0)):
                number, count, name, past = number + 1, 0, name + rng.choice([-2, -1, 1]), 0
                bounds += [len(numbers)] * rng.randint(1, 2)
            numbers.append(number), places.append(count), positions.append(base + past + count), names.append(name)
            count += 1
    numbers, places, positions, names = (
        torch.tensor(x).view(batch, length) for x in (numbers, places, positions, names)
    )
    bounds = torch.tensor([*bounds, batch * length], dtype=torch.int32)
    return numbers, places, dict(zip(NAMES, (positions, names.int(), bounds, bounds), strict=True))


def parse(marks, numbers):
    return find_packing(marks, numbers, None if (numbers >= 0).all() else numbers >= 0)


@pytest.mark.parametrize("mix", MIXES, ids="+".join)
def test_every_mix_of_marks_gives_the_sequences_back(mix):
    for seed in range(150):
        numbers, places, marks = draw(seed)
        packing, tokens = parse({name: marks[name] for name in mix}, numbers), numbers >= 0
        assert (packing is None) == (mix == ("position_ids",) and numbers.max() < 1), seed
        if packing is not None:
            assert torch.equal(packing.numbers().long(), numbers.clamp(min=0).cummax(1).values), seed
            assert torch.equal(packing.positions(), places), seed
            for row, found in zip((places == 0) & (numbers > 0), packing.boundaries().tolist(), strict=True):
                assert found == [0, *row.nonzero()[:, 0].tolist(), *[len(row)] * int((~row).sum())], seed
            assert not (packing.starts & ~tokens).any()


def test_flattened_bounds_let_each_token_see_just_its_own_sequence():
    for seed in range(150):
        numbers, _, marks = draw(seed, holes=False)
        (bounds, longest), (batch, length) = parse(marks, numbers).flattened(), numbers.shape
        assert bounds.dtype == torch.int32 and (bounds[0], bounds[-1]) == (0, batch * length)
        assert bounds.diff().min() > 0 and bounds.diff().max() == longest
        found = torch.arange(len(bounds) - 1).repeat_interleave(bounds.diff())
        known, tokens = (numbers + 100 * torch.arange(batch)[:, None]).flatten(), numbers.flatten() >= 0
        assert torch.equal((found[:, None] == found).tril()[tokens], (known[:, None] == known).tril()[tokens]), seed


def test_padding_within_a_sequence_cannot_be_flattened():
    with pytest.raises(ValueError, match="got some within one"):
        Packing(torch.tensor([[0, 0, 0, 1]]).bool(), torch.tensor([[1, 0, 1, 1]]).bool()).flattened()


def test_a_sequence_starts_where_any_mark_says_so():
    marks = {"position_ids": torch.tensor([[0, 1, 0, 1, 2, 3]]), "seq_idx": torch.tensor([[0, 0, 0, 1, 1, 1]])}
    packing = find_packing(marks | {"cu_seq_lens_q": [0, 5, 6]}, torch.zeros(1, 6))
    assert packing.numbers().tolist() == [[0, 0, 1, 2, 2, 3]]


@pytest.mark.parametrize(
    ("positions", "mask"),
    [
        pytest.param([0, 0, 0, 1, 2], [0, 0, 1, 1, 1], id="left padding"),
        pytest.param([1, 1, 0, 1, 2], [0, 0, 1, 1, 1], id="left padding with ones"),
        pytest.param([0, 1, 2, 0, 0], [1, 1, 1, 0, 0], id="right padding"),
        pytest.param([0, 1, 2, 0, 1], [1, 1, 1, 0, 1], id="generated after right padding"),
        pytest.param([7, 0, 0, 8, 9], [1, 0, 0, 1, 1], id="a padded turn after a cache"),
        pytest.param([0, 1, 5, 6, 9], [1] * 5, id="gaps"),
        pytest.param([0, 1, 1, 1, 2], [1] * 5, id="a shared position"),
        pytest.param([0], [1], id="one token"),
    ],
)
def test_what_is_not_packing(positions, mask):
    positions = torch.tensor([positions])
    assert find_packing({"position_ids": positions}, positions, torch.tensor([mask]).bool()) is None


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"seq_idx": torch.zeros(2, 5)}, r"seq_idx of shape \[2, 4\] like the input, got \[2, 5\]"),
        ({"position_ids": torch.zeros(3, 4)}, r"position_ids of shape \[2, 4\]"),
        ({"seq_idx": [[0] * 4] * 2}, "as a tensor, got list"),
        ({"cu_seqlens": torch.zeros(2, 3)}, r"\[sequences \+ 1\], got \[2, 3\]"),
        ({"cu_seq_lens_q": torch.tensor([5, 3])}, "running sum"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 9])}, "the input's 8 positions"),
    ],
)
def test_bad_marks_are_refused(marks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        find_packing(marks, torch.zeros(2, 4))


def everything(marks, tokens):
    packing = find_packing(marks, tokens, tokens)
    return packing.numbers(), packing.positions(), packing.boundaries(), *packing.flattened()


def test_a_graph_finds_the_same():
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    for numbers, _, marks in itertools.islice(
        (x for x in (draw(s, holes=False) for s in range(99)) if len(x[0]) > 1), 3
    ):
        *got, bounds, longest = compiled(marks, numbers >= 0)
        *expected, exact, _ = everything(marks, numbers >= 0)
        assert all(map(torch.equal, got, expected))
        assert torch.equal(bounds.unique_consecutive(), exact) and longest == numbers.shape[1]


@pytest.mark.gpu
def test_marks_beside_the_positions_need_no_wait():
    numbers, _, marks = draw(0)
    on_gpu, tokens = {name: mark.cuda() for name, mark in marks.items()}, (numbers >= 0).cuda()
    found = on_side_stream(lambda: find_packing(on_gpu, tokens, tokens).boundaries(), tokens)
    assert torch.equal(found.cpu(), parse(marks, numbers).boundaries())
