"""Finding, copying, comparing and moving arrays all see the same parts of an object."""

import io
from collections import OrderedDict, UserDict, deque, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import truelap
from truelap.introspect.copies import with_arrays_replaced, with_data_replaced
from truelap.introspect.objects import arrays_in, is_record, parts, rebuilt
from truelap.introspect.outputs import outputs_of

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True, slots=True)
class Slotted:
    content: object


class Plain:
    def __init__(self, content, other=None):
        self.content, self.other = content, other

    def get(self):
        return self.content


class Store(MutableMapping):
    def __init__(self, content):
        self.inner = {"key": content}

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class History(deque):
    def __init__(self, first):
        super().__init__([first], maxlen=3)


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


DATA = {
    "deque with its own constructor": History,
    "attribute dict": lambda x: AttributeDict(key=x),
    "list": lambda x: [1, x],
    "deque": lambda x: deque([x], maxlen=3),
    "named tuple": lambda x: Pair("a", x),
    "ordered dict": lambda x: OrderedDict(key=x),
    "UserDict": lambda x: UserDict(key=x),
    "slots": Slotted,
    "namespace": lambda x: SimpleNamespace(key=x),
}
OBJECTS = {"own class": Plain, "own mapping": Store}
CODE = {
    "closure": lambda x: lambda: x,
    "default": lambda x: lambda y=x: y,
    "partial": lambda x: partial(dict, key=x),
    "method": lambda x: Plain(x).get,
}


@pytest.mark.parametrize("name", DATA | OBJECTS | CODE)
def test_an_array_that_is_found_is_also_copied(name):
    array = np.ones(3)
    holder = (DATA | OBJECTS | CODE)[name](array)
    made = with_arrays_replaced(holder, lambda found: found + 1)
    assert type(made) is type(holder)
    assert [found.tolist() for found in arrays_in(made)] == [[2, 2, 2]]
    assert [found is array for found in arrays_in(holder)] == [True]


@pytest.mark.parametrize("name", [*DATA, "own mapping"])
def test_an_array_in_data_is_compared(name, cpu):
    def returning(value):
        return lambda: cpu.work(1e-3) or (DATA | OBJECTS)[name](np.full(3, value))

    verdicts = [truelap.compare({"a": returning(1), "b": returning(n)}).outputs for n in (1, 2)]
    assert verdicts == ["agree", "differ"]


@pytest.mark.parametrize("name", DATA)
def test_prefetch_reaches_a_tensor_in_any_container(name):
    tensor = torch.ones(3)
    (batch,) = truelap.prefetch(iter([DATA[name](tensor)]), "cpu")
    assert [(found is tensor, found.tolist()) for found in arrays_in(batch)] == [(False, [1, 1, 1])]
    assert arrays_in(with_data_replaced(batch, torch.neg))[0].tolist() == [-1, -1, -1]


def test_an_object_is_not_judged_by_its_attributes():
    class Buffer(io.BytesIO):
        pass

    buffer = Buffer(b"the real content")
    buffer.name = "the same in every buffer"
    assert [output.dtype for output in outputs_of(buffer).values()] == ["unknown"]


def test_a_counter_in_a_result_does_not_hide_a_wrong_array(cpu):
    def scaling(factor):
        def call(counter):
            cpu.work(1e-3)
            counter.content += 1
            return np.full(3, factor), counter

        return call

    assert truelap.compare({"a": scaling(1), "b": scaling(2)}, Plain(0)).outputs == "differ"


@pytest.mark.parametrize("base", [list, dict, deque, set])
def test_the_attributes_of_a_container_are_copied_too(base):
    holder = type("Holder", (base,), {})()
    holder.weight, holder.label = np.ones(3), "kept"
    made = with_arrays_replaced(holder, np.negative)
    assert (made.weight[0], made.label, holder.weight[0]) == (-1, "kept", 1)


def test_an_object_that_holds_itself_ends_every_search():
    looped = Plain(np.ones(3))
    looped.other = [looped] * 20
    assert len(arrays_in(looped)) == 1
    assert with_arrays_replaced(looped, np.negative).content[0] == -1


@given(
    st.recursive(
        st.integers(),
        lambda inner: st.one_of(
            st.lists(inner),
            st.builds(deque, st.lists(inner)),
            st.builds(Pair, inner, inner),
            st.builds(Slotted, inner),
            st.dictionaries(st.text(max_size=2), inner),
        ),
    ).filter(lambda value: not isinstance(value, int))
)
def test_rebuilding_from_its_own_parts_gives_an_equal_value(value):
    made = rebuilt(value, parts(value, is_record))
    assert (type(made), made) == (type(value), value)
