import pickle
from dataclasses import FrozenInstanceError, field, replace

import pytest

from ggplug._frozen import frozen


@frozen
class Point:
    x: int
    label: str = field(default="", compare=False)
    cost: int = field(default=0, repr=False)


@frozen
class Corner(Point):
    pass


def test_records_compare_by_class_and_compared_fields():
    assert {Point(1, "a"), Point(1, "b"), Point(2), Corner(1)} == {Point(1), Point(2), Corner(1)}
    assert Point(1) != Point(1, cost=1)
    assert Point(1) != Corner(1)
    assert Point(1) != (1, "", 0)


def test_a_record_is_copied_and_never_changed():
    point = Corner(1, "a", 5)
    with pytest.raises(FrozenInstanceError):
        point.x = 2
    assert pickle.loads(pickle.dumps(point)) == point
    assert repr(replace(point, x=2)) == "Corner(x=2, label='a')"
