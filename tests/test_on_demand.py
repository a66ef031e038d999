import pickle
from dataclasses import dataclass, replace

import pytest

from placesim.on_demand import OnDemand, defer, derive, evolve, postpone


@dataclass(frozen=True, slots=True)
class Model(OnDemand):
    name: str
    rows: tuple = ()

    _derived_from = frozenset(["rows"])


def test_a_deferred_field_is_computed_once_and_only_when_it_is_read():
    calls = []
    model = defer(Model, {"rows": lambda: calls.append(1) or (1, 2)}, name="a")
    renamed = evolve(model, name="b")
    assert (renamed.name, calls) == ("b", [])
    assert (renamed.rows, model.rows, calls) == ((1, 2), (1, 2), [1])
    with pytest.raises(AttributeError, match="columns"):
        _ = model.columns


def test_a_record_with_deferred_fields_acts_like_a_plain_one():
    plain = Model("a", (1, 2))
    for copy in (lambda each: each, replace, lambda each: pickle.loads(pickle.dumps(each))):
        assert copy(postpone(Model("a"), rows=lambda: (1, 2))) == plain


def test_a_derived_value_lasts_until_its_source_changes():
    model = Model("a", (1, 2))
    assert derive(model, "total", lambda each: sum(each.rows)) == 3
    assert derive(evolve(model, name="b"), "total", lambda _: None) == 3
    assert derive(evolve(model, rows=(5,)), "total", lambda each: sum(each.rows)) == 5
