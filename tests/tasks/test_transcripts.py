import pytest

from npuopt.tasks.transcripts import edits, token_errors

TEXT = list(range(25))


@pytest.mark.parametrize(
    ("want", "got", "count"),
    [("kitten", "sitting", 3), ("abcd", "bcd", 1), ("", "ab", 2), ("ab", "", 2), ("ab", "ab", 0)],
)
def test_edits(want, got, count):
    assert edits(want, got) == count


@pytest.mark.parametrize(
    ("pairs", "limit", "points", "verdict"),
    [
        ([(TEXT, TEXT)] * 4, None, 0, "good"),
        ([(TEXT, TEXT)], None, 0, "unknown"),
        ([(TEXT, TEXT[2:])] * 8, None, 8, "lost"),
        ([(TEXT, TEXT[2:])] * 8, 10, 8, "good"),
        ([(TEXT, TEXT)] * 7 + [([], TEXT)], None, 100 / 7, "unknown"),
        ([([], [])], None, None, "unknown"),
    ],
)
def test_token_errors(pairs, limit, points, verdict):
    loss = token_errors(pairs, limit)
    assert (loss.points, loss.verdict) == (pytest.approx(points), verdict)
