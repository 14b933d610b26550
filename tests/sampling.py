"""Selects a subset of a test's parameter combinations that covers every value of every parameter."""

from collections import Counter


def sample_items(items):
    """Return a greedy cover of the parameter values of one test's `items`. With one `parametrize` mark, return all."""
    keys = {item: _get_parameter_keys(item) for item in items}
    uncovered, use_counts, selected = set().union(*keys.values()), Counter(), []
    while uncovered:
        item = max(items, key=lambda item: (len(keys[item] & uncovered), -sum(use_counts[key] for key in keys[item])))
        uncovered -= keys[item]
        use_counts.update(keys[item])
        selected.append(item)
    return selected or items


def _get_parameter_keys(item):
    """Return one key for each `parametrize` mark of `item`. Keys use `id`, because values may be unhashable."""
    argnames = [mark.args[0] for mark in item.iter_markers("parametrize")]
    argnames = [names.replace(",", " ").split() if isinstance(names, str) else names for names in argnames]
    return {tuple((name, id(item.callspec.params[name])) for name in names) for names in argnames}
