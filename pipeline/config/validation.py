"""Parsing and validation of user-edited YAML files, with one-line error messages."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from pipeline.utils.errors import PipelineError

# These limits apply after alias expansion, which can grow a document exponentially.
MAX_YAML_SIZE = 1_000_000  # in bytes of the file, and in characters of all scalars
MAX_YAML_NODE_COUNT = 50_000
MAX_YAML_DEPTH = 50
MAX_MESSAGE_LENGTH = 500  # characters


class StrictModel(BaseModel):
    """A frozen model that rejects unknown keys and never coerces `true` or "3" to a number."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: object) -> object:
        if isinstance(data, dict):
            for key in data:
                if key not in cls.model_fields:
                    context = {"key": str(key), "hint": suggest_choice(str(key), cls.model_fields)}
                    raise PydanticCustomError("unknown_key", "unknown key; {hint}", context)
        return data


ModelT = TypeVar("ModelT", bound=StrictModel)
Fraction = Annotated[float, Field(ge=0, lt=1)]


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a hint that names the choice closest to `value`, or all choices if none is close."""
    sorted_choices = sorted(choices)
    matches = get_close_matches(value.lower(), sorted_choices, n=1)
    if matches:
        return f"did you mean {matches[0]}?"
    return f"choose from {', '.join(sorted_choices)}"


def match_choice(value: object, choices: Iterable[str]) -> object:
    """Return the choice that equals `value` ignoring case, or raise ValueError with a hint."""
    choices = list(choices)
    matches = [choice for choice in choices if choice.lower() == str(value).lower()]
    if not matches:
        raise ValueError(f"{value!r} is not known; {suggest_choice(str(value), choices)}")
    return value if value in matches else matches[0]


def accept_integer_or(keyword: str, minimum: int = 0) -> BeforeValidator:
    """Return a validator for `int | Literal[keyword]` that reports one error for both types."""

    def validate_value(value: object) -> object:
        if value != keyword and not (type(value) is int and value >= minimum):
            raise ValueError(
                f"should be {keyword} or an integer of at least {minimum}, not {value!r}"
            )
        return value

    return BeforeValidator(validate_value)


def read_yaml(path: Path) -> Any:
    """Return the document at `path`, or raise PipelineError if it is invalid or too large."""
    try:
        if path.stat().st_size > MAX_YAML_SIZE:
            raise PipelineError(f"{path} exceeds the limit of {MAX_YAML_SIZE:,} bytes.")
        content = path.read_bytes()
        # DVC also uses ruamel.yaml, so both parse a value such as 1e-3 as a number.
        if root := YAML(typ="safe", pure=True).compose(content):
            _check_expanded_size(root, path)
        return YAML(typ="safe", pure=True).load(content)
    except OSError as error:
        raise PipelineError(f"{path}: {error.strerror}") from error
    except RecursionError as error:
        raise _create_depth_error(path) from error
    except MarkedYAMLError as error:
        message = _shorten_message(str(error.problem))
        raise PipelineError(f"{path}, line {error.problem_mark.line + 1}: {message}") from error
    except YAMLError as error:
        message = str(error).splitlines()[0]
        raise PipelineError(f"{path} is not valid UTF-8 YAML: {message}") from error
    except (ValueError, TypeError, KeyError) as error:  # from a constructor, as for 2024-13-01
        raise PipelineError(
            f"{path} has an invalid value: {_shorten_message(str(error))}. If it is text, quote it."
        ) from error


def validate_config(schema: type[ModelT], data: object, file_name: Path | str) -> ModelT:
    """Return `data` as a `schema` instance, or raise PipelineError for the first invalid key."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        message = _shorten_message(_format_error(error.errors()[0], schema))
        raise PipelineError(f"{file_name}: {message}") from error


def _check_expanded_size(root: Node, path: Path) -> None:
    """Traverse the document with its aliases expanded, and stop at the first exceeded limit."""
    node_count = 0
    character_count = 0
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_YAML_DEPTH:
            raise _create_depth_error(path)
        if isinstance(node, ScalarNode):
            character_count += len(node.value)
        else:
            children = list(chain(*node.value)) if isinstance(node, MappingNode) else node.value
            node_count += len(children)
            pending.extend((child, depth + 1) for child in children)
        if node_count > MAX_YAML_NODE_COUNT or character_count > MAX_YAML_SIZE:
            raise PipelineError(
                f"{path} exceeds the limit of {MAX_YAML_NODE_COUNT:,} values or {MAX_YAML_SIZE:,} "
                "characters when its aliases (*name) are expanded. Remove the nested aliases."
            )


def _create_depth_error(path: Path) -> PipelineError:
    return PipelineError(
        f"{path} exceeds the limit of {MAX_YAML_DEPTH} nesting levels. Check for an alias (*name) "
        "inside its own anchor."
    )


def _shorten_message(message: str) -> str:
    """Return one line of bounded length. Both ends remain, since they hold the key and the hint."""
    line = " ".join(message.splitlines())
    if len(line) <= MAX_MESSAGE_LENGTH:
        return line
    end_length = MAX_MESSAGE_LENGTH // 2
    return f"{line[:end_length]} ... {line[-end_length:]}"


def _iterate_key_paths(schema: type[StrictModel], prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of every key in `schema`, such as train.epochs."""
    for name, field in schema.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, StrictModel):
            yield from _iterate_key_paths(field.annotation, f"{prefix}{name}.")


def _format_error(error: ErrorDetails, schema: type[StrictModel]) -> str:
    # List indices are displayed starting at 1.
    location = [item + 1 if isinstance(item, int) else item for item in error["loc"]]
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "unknown_key":
        key = error["ctx"]["key"]
        location.append(key)
        valid_paths = [path for path in _iterate_key_paths(schema) if path.split(".")[-1] == key]
        # A layer's keys are unrelated to keys of the same name elsewhere in the file.
        is_in_list = any(isinstance(item, int) for item in location)
        if valid_paths and not is_in_list:
            message = f"this key belongs at {' or '.join(valid_paths)}"
    elif error["type"] == "missing":
        message = "this key is missing"
    elif error["type"] == "model_type":
        message = f"should be a mapping of `key: value` lines, not {error['input']!r}"
    elif message.startswith("Input "):
        message = f"{message.removeprefix('Input ')}, not {error['input']!r}"
    if not location:
        return message
    return f"{'.'.join(map(str, location))}: {message}"
