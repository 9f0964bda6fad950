import math

import pytest
import torch

from atom_core.comparison import error_where_finite, relative_error


def test_errors_are_shares_of_the_reference():
    expected = torch.tensor([[3.0, 4.0], [0.0, 0.0]])
    actual = torch.tensor([[3.0, 5.0], [0.0, 0.0]])
    assert float(relative_error(actual, expected)) == pytest.approx(0.2)
    assert relative_error(actual, expected, dim=1).tolist() == pytest.approx([0.2, 0])
    assert float(relative_error(actual, expected, by_largest=True)) == 0.25
    assert float(relative_error(actual, expected, relative_to=2 * expected)) == pytest.approx(0.1)


@pytest.mark.parametrize("by_largest", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_never_passes(value, by_largest):
    sound = torch.ones(2)
    spoiled = torch.tensor([1, value])
    for actual, expected in ((spoiled, sound), (sound, spoiled), (spoiled, spoiled)):
        assert relative_error(actual, expected, by_largest=by_largest) == math.inf


def test_a_nan_on_purpose_must_reach_the_same_places():
    sound = torch.ones(2)
    spoiled = torch.tensor([1, math.nan])
    assert error_where_finite(2 * spoiled, spoiled) == 1
    assert error_where_finite(sound, spoiled) == math.inf
    assert error_where_finite(spoiled, sound) == math.inf
