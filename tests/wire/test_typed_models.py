"""A model reads back what it wrote, a union keeps its members apart, and a schema fits both."""

import dataclasses
import os
import threading
from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, TypeVar

import jsonschema
import pydantic
import pytest
from cattrs.strategies import configure_tagged_union
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from pydantic.alias_generators import to_camel
from typing_extensions import NotRequired, TypeAliasType, TypedDict

from cotal_sync import DataMismatchError, MessageTooLargeError, make_converter
from cotal_sync._wire.envelopes import write_content
from cotal_sync._wire.schema import json_schema
from cotal_sync._wire.structure import data_as
from tests.wire.test_typed_data import LEAVES, Box, Line, Order, Tree, sent

T = TypeVar("T")

ALIASES = [
    lambda name: {},
    lambda name: {"alias": f"{name}A"},
    lambda name: {"serialization_alias": f"{name}S"},
    lambda name: {"validation_alias": f"{name}V"},
    lambda name: {"serialization_alias": f"{name}S", "validation_alias": f"{name}V"},
    lambda name: {"validation_alias": AliasChoices(f"{name}V", f"{name}W")},
    lambda name: {"validation_alias": AliasPath(f"{name}V", 0)},
]
CONFIGS = [{}, {"extra": "forbid"}, {"alias_generator": to_camel}, {"defer_build": True}]
FIELD_TYPES = [bool, int, str, date, Decimal, list[datetime], set[int], dict[int, str], int | None]


@st.composite
def instances(draw, depth=2):
    """An instance of a new model or pydantic dataclass, with aliases of every kind."""
    annotations, fields, values = {}, {}, {}
    for name in ("dry_run", "type", "default")[: draw(st.integers(1, 3))]:
        if depth and draw(st.booleans()):
            values[name] = [draw(instances(depth - 1))]
            annotations[name] = list[type(values[name][0])]
        else:
            annotations[name] = cls = draw(st.sampled_from(FIELD_TYPES))
            values[name] = draw(LEAVES.get(cls, st.from_type(cls)))
        fields[name] = Field(None, **draw(st.sampled_from(ALIASES))(name))
    config = draw(st.sampled_from(CONFIGS))
    body = {"__annotations__": annotations, "__module__": __name__, **fields}
    if draw(st.booleans()):
        cls = type("Model", (BaseModel,), body | {"model_config": config})
    else:
        cls = pydantic.dataclasses.dataclass(type("Record", (), body), config=config)
    instance = cls()
    for name, value in values.items():
        setattr(instance, name, value)
    return instance


@given(instances())
def test_any_model_reads_back_what_it_wrote(model):
    data = sent(model)
    assert data_as(data, type(model)) == model
    assert sent(model, make_converter()) == data


def test_a_model_is_written_by_its_serialization_alias_and_also_read_by_its_validation_alias():
    class Job(BaseModel):
        dry_run: bool = Field(False, serialization_alias="dryRun", validation_alias="dry")

    assert sent(Job(dry=True)) == {"dryRun": True}
    assert data_as({"dry": True}, Job).dry_run


def test_aliases_that_differ_are_read_inside_unions_and_containers():
    class Count(BaseModel):
        count: int = Field(0, serialization_alias="v")

    class Word(BaseModel):
        word: str = Field("", serialization_alias="v")

    @dataclasses.dataclass
    class Wrapper:
        inner: Count

    class Tagged(BaseModel):
        kind: Literal["tagged"] = "tagged"
        first: int = Field(0, validation_alias=AliasPath("pair", 0))
        second: int = Field(0, validation_alias=AliasPath("pair", 1))

    class Other(BaseModel):
        kind: Literal["other"] = "other"

    class All(BaseModel):
        either: list[Count | Word | None]
        by_name: dict[str, tuple[Count, Word]]
        wrapped: Sequence[Wrapper]
        tagged: Other | Tagged = Field(discriminator="kind")
        again: "All | None" = None

    count, word = Count(count=1), Word(word="a")
    fields = {"by_name": {"v": (count, word)}, "wrapped": [Wrapper(count)]}
    value = All(either=[word, count, None], tagged=Tagged(pair=[1, 2]), **fields)
    value.again = value.model_copy()
    assert data_as(sent(value), All) == value


def test_a_field_whose_path_begins_with_its_own_name_is_read_both_ways():
    class Place(BaseModel):
        city: str = Field(validation_alias=AliasPath("city", "name"))

    place = data_as({"city": {"name": "Oslo"}}, Place)
    assert place.city == data_as(sent(place), Place).city == "Oslo"


def test_a_set_is_written_in_the_same_order_in_every_process():
    assert sent(set("qwertyuiop")) == sorted("qwertyuiop")
    assert sent({1, "a", None}) == ["a", 1, None]


class Shipment(BaseModel):
    due: date
    weight: int = 0
    tracking: int = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def unchanged(cls, data):
        return data

    @pydantic.field_serializer("tracking")
    def as_text(self, tracking):
        return str(tracking)


def test_a_models_own_validators_and_serializers_read_back_and_still_nothing_is_coerced():
    shipment = Shipment(due=date(2030, 1, 31), tracking=2**60)
    assert data_as(sent(shipment), Shipment) == shipment
    for weight in ("3", True):
        with pytest.raises(DataMismatchError) as raised:
            data_as({"due": "2030-01-31", "weight": weight}, Shipment)
        assert raised.value.path == "data['weight']"


def test_a_number_that_pydantic_would_write_as_null_is_refused():
    class Result(BaseModel):
        extra: dict[str, Any]

    with pytest.raises(ValueError, match=r"\['extra'\]\['loss'\] is nan"):
        sent(Result(extra={"loss": float("nan")}))


class Cancel(BaseModel):
    order: int


class Hold(BaseModel):
    order: int


class Refund(BaseModel):
    order: int
    amount: int = 0


class Note(TypedDict):
    order: int
    text: NotRequired[str]


@dataclasses.dataclass
class Reorder:
    order: int
    count: int


@given(st.permutations([Cancel, Refund, Reorder, list[Cancel], list[Refund]]), st.integers())
def test_a_union_gives_back_the_member_that_was_sent_in_any_order(members, number):
    union = members[0] | members[1] | members[2] | members[3] | members[4]
    cancel, refund = Cancel(order=number), Refund(order=number)
    for value in (cancel, refund, Reorder(number, 1), [cancel], [refund]):
        assert data_as(sent(value), union) == value


def test_a_union_that_the_data_cannot_decide_is_refused():
    with pytest.raises(DataMismatchError, match="fits Cancel and Hold equally"):
        data_as(sent(Hold(order=1)), Cancel | Hold)
    assert data_as({"order": 1, "text": "x"}, Cancel | Note) == {"order": 1, "text": "x"}


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


def test_pydantics_own_annotations_are_obeyed():
    pet = Annotated[Cat | Dog, Field(discriminator="kind")]
    assert data_as([{"kind": "dog"}], list[pet]) == [Dog(kind="dog")]
    with pytest.raises(DataMismatchError, match="greater than 0"):
        data_as(0, Annotated[int, Field(gt=0)])


@pytest.mark.parametrize("end", ["", "Z", ".000Z", "+02:00"])
def test_a_midnight_is_a_date(end):
    text = f"2030-01-31T00:00:00{end}"
    assert data_as(text, date) == data_as({"due": text}, Shipment).due == date(2030, 1, 31)


Lines = TypeAliasType("Lines", list[Line])
Many = TypeAliasType("Many", list[T] | None, type_params=(T,))


def test_a_type_alias_is_read_as_what_it_stands_for():
    lines = [Line("a", 1)]
    for cls in (Lines, Lines | int, Many[Line]):
        assert data_as(sent(lines), cls) == lines
        jsonschema.validate(sent(lines), json_schema(cls))
        with pytest.raises(DataMismatchError):
            data_as([1], cls)


def test_a_recursive_type_statement_is_read():
    names = {"date": date}
    try:
        exec("type Nest = date | list[Nest]", names)
    except SyntaxError:
        pytest.skip("the type statement needs Python 3.12")
    assert data_as([["0001-01-01"]], names["Nest"]) == [[date.min]]
    validator = jsonschema.Draft202012Validator(json_schema(names["Nest"]))
    assert validator.is_valid([["0001-01-01"]]) and not validator.is_valid([[1]])


@dataclasses.dataclass
class Base:
    name: str


@dataclasses.dataclass
class Derived(Base):
    rank: int


@dataclasses.dataclass
class Holder:
    base: Base | None
    words: list[str]
    bases: dict[str, Base]


def test_a_converter_with_no_hooks_goes_by_values_and_not_by_annotations():
    value = Holder(Derived("a", 1), "abc", {"b": Derived("b", 2)})
    assert sent(value, make_converter()) == sent(value)
    assert sent(value)["base"] == {"name": "a", "rank": 1}


def test_a_hook_for_an_annotation_applies_to_the_fields_that_mention_it():
    @dataclasses.dataclass
    class Plan:
        steps: list[Base | Reorder]

    converter = make_converter()
    configure_tagged_union(Base | Reorder, converter)
    plan = Plan([Base("a")])
    assert sent(plan, converter) == {"steps": [{"name": "a", "_type": "Base"}]}
    assert data_as(sent(plan, converter), Plan, converter=converter) == plan


@pytest.mark.parametrize("double", [lambda x: [x, x], lambda x: Box({"a": x, "b": x})])
@pytest.mark.parametrize("converter", [None, make_converter()])
def test_a_value_that_shares_itself_is_refused_without_being_written_out(double, converter):
    value = double(1)
    assert sent([value, value], converter) == [sent(value)] * 2
    for _ in range(40):
        value = double(value)
    with pytest.raises(MessageTooLargeError, match="data is at least"):
        write_content(None, value, converter=converter)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_slow_validator_does_not_delay_a_fork():
    entered, forked = threading.Event(), threading.Event()
    waits = []

    class Slow(BaseModel):
        @pydantic.model_validator(mode="after")
        def wait_for_the_fork(self):
            entered.set()
            waits.append(forked.wait(1.5))
            return self

    reader = threading.Thread(target=data_as, args=({}, Slow))
    reader.start()
    entered.wait()
    if not (child := os.fork()):
        os._exit(0)
    forked.set()
    reader.join()
    os.waitpid(child, 0)
    assert waits == [True]


@pytest.mark.parametrize("cls", LEAVES, ids=str)
@settings(max_examples=settings.default.max_examples // 10)
@given(st.data())
def test_the_schema_allows_what_is_written_and_a_converter_changes_nothing(cls, data):
    value = [Box(data.draw(LEAVES[cls]))]
    jsonschema.validate(sent(value), json_schema(list[Box[cls]]))
    assert sent(value, make_converter()) == sent(value)


SAMPLES = [
    *(None, True, 1, 1.0, 1.5, "", "a", "red", "1.5", "2030-01-31", "2030-13-31", "PT1H", "10:30"),
    *("2030-01-31T10:30:00Z", [], [1], [1, "2030-01-31"], {}, {"order": 1}, {"order": 1.0}),
    *({"order": "1"}, {"sku": "a"}, {"sku": "a", "quantity": 1}, {"children": [{"children": 1}]}),
    *({"due": "tomorrow"}, {"order": 1, "text": 2}, {"kind": "cat"}, {"kind": "cow"}),
]


def test_what_the_schema_allows_is_read():
    plain = [cls for cls in LEAVES if "numpy" not in str(cls)]
    for cls in [*plain, Refund, Shipment, Note, Cat | Dog, Tree | Order]:
        validator = jsonschema.Draft202012Validator(json_schema(cls))
        for sample in filter(validator.is_valid, SAMPLES):
            data_as(sample, cls)


def test_a_schema_keeps_two_models_definitions_of_one_name_apart():
    def outer(kind):
        inner = pydantic.create_model("Inner", value=(kind, ...))
        return pydantic.create_model("Outer", inner=(inner, ...))

    validator = jsonschema.Draft202012Validator(json_schema(tuple[outer(int), outer(str)]))
    number, text = {"inner": {"value": 1}}, {"inner": {"value": "a"}}
    assert validator.is_valid([number, text]) and not validator.is_valid([text, text])


def test_a_schema_needs_a_hook_for_a_foreign_type():
    with pytest.raises(TypeError, match="converter="):
        json_schema(Box[Fraction])
    converter = make_converter()
    converter.register_structure_hook(Fraction, lambda text, _: Fraction(text))
    assert json_schema(Box[Fraction], converter)["properties"] == {"content": {}}


def test_a_schema_is_refused_for_keys_that_no_json_could_have():
    with pytest.raises(TypeError, match="keys are strings"):
        json_schema(Box[dict[int, str]])


def test_a_default_that_looks_like_a_schema_is_left_alone():
    class Job(BaseModel):
        options: dict = {"type": "string", "format": ["a"]}

    assert json_schema(Job)["properties"]["options"]["default"] == Job().options
