from itertools import product

import pytest
from sampling import sample_items


class FakeItem:
    def __init__(self, argnames, **params):
        self.argnames, self.params, self.callspec = argnames, params, self

    def iter_markers(self, name):
        return [pytest.mark.parametrize(names, []).mark for names in self.argnames]


def test_every_value_is_covered_by_the_minimum_item_count():
    items = [FakeItem(["a", "b"], a=a, b=b) for a, b in product(range(4), ([0], [1]))]
    selected = sample_items(items)
    assert sorted(item.params["a"] for item in selected) == [0, 1, 2, 3]
    assert sorted(item.params["b"] for item in selected) == [[0], [0], [1], [1]]


@pytest.mark.parametrize("names", ["a, b", ("a", "b")])
def test_every_item_of_a_single_parametrize_mark_is_selected(names):
    items = [FakeItem([names], a=a, b=b) for a, b in product(range(2), repeat=2)]
    assert set(sample_items(items)) == set(items)


def test_an_item_without_parameters_is_selected():
    items = [FakeItem([])]
    assert sample_items(items) == items
