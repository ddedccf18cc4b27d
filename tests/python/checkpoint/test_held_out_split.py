"""Which text is fitted on, and which is held out."""

import numpy as np
import pytest

from lowcast.checkpoint._with_data.split import count, least_tokens, split, tokens_to_read

START = 1


def words(size, seed=0):
    return np.random.default_rng(seed).integers(2, 50_000, size, dtype=np.int32)


def cut(tokens, length=512):
    steps = range(0, len(tokens), length - 1)
    return [np.insert(tokens[at : at + length - 1], 0, START) for at in steps]


def passages(windows, width=20):
    return {
        w[at : at + width].tobytes() for w in windows for at in range(max(len(w) - width, 0) + 1)
    }


def checked_split(windows, limit):
    result = split(windows, limit, [START])
    assert result.is_unseen
    assert passages(result.fitted).isdisjoint(passages(result.held_out))
    assert 0.9 * min(limit, count(windows)) <= count(result.fitted) <= limit
    assert 0 < count(result.held_out) <= min(limit // 8, 4096)
    assert all(window[0] == START for window in (*result.fitted, *result.held_out))
    return result


@pytest.mark.parametrize(
    ("limit", "held"), [(2048, 256), (2000, 250), (12_288, 1024), (65_536, 4096)]
)
def test_with_more_data_the_first_tokens_are_fitted_and_later_ones_held_out(limit, held):
    windows = cut(words(tokens_to_read(limit)))
    result = checked_split(windows, limit)
    assert np.array_equal(np.concatenate(result.fitted), np.concatenate(windows)[:limit])
    assert count(result.held_out) == held


@pytest.mark.parametrize("length", [3, 40, 512, 100_000])
@pytest.mark.parametrize("size", [256, 2048, 6000])
def test_with_no_more_data_a_tenth_at_most_is_held_out(size, length):
    windows = cut(words(size), length)
    total = count(windows)
    assert total // 20 <= count(checked_split(windows, total).held_out) <= total // 10


def test_a_few_tokens_beyond_the_limit_are_not_all_that_is_measured():
    assert 400 <= count(checked_split(cut(words(8192 + 40)), 8192).held_out) <= 819


@pytest.mark.parametrize("limit", [4096, 100_000])
@pytest.mark.parametrize("period", [700, 1022, 3000])
def test_a_text_that_repeats_itself_at_any_place_in_a_window(period, limit):
    checked_split(cut(np.resize(words(period), 9000)), limit)


@pytest.mark.parametrize("length", [5, 200])
def test_records_that_are_there_many_times(length):
    checked_split(8 * cut(words(1000), length), 4096)


def test_new_text_is_found_behind_a_repeat():
    first, new = cut(words(2044)), cut(words(1022, seed=1))
    result = checked_split([*first, first[0], *new], 2048)
    assert np.array_equal(result.held_out, [new[0][:256]])


@pytest.mark.parametrize("limit", [4096, 100_000])
def test_a_prompt_that_every_record_has_stays_in_the_fitted_text(limit):
    prompt = np.insert(words(150, seed=99), 0, START)
    result = checked_split([np.append(prompt, words(100, seed)) for seed in range(30)], limit)
    assert all(np.array_equal(window[:80], prompt[:80]) for window in result.fitted)


def test_one_sentence_over_and_over_leaves_nothing_unseen():
    windows = cut(np.resize(words(9), 8192))
    result = split(windows, 32_768, [START])
    assert (result.is_unseen, count(result.fitted)) == (False, count(windows))
    assert count(result.held_out) == count(windows) // 10


def test_the_least_data():
    assert [least_tokens(size) for size in (64, 576, 16_384)] == [256, 1152, 2048]
