"""Converts YAML 1.2 nodes to values of the expected types, within fixed limits, with errors that name the line."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, StreamMark
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

#: The types that a value may have; () allows any
type Types = tuple[type, ...]

MAX_FILE_BYTES = 64 << 10
#: Nodes plus characters, with every alias expanded
MAX_EXPANDED_SIZE = 256 << 10
MAX_DEPTH = 20

_DEPTH_MESSAGE = f"the nesting is deeper than {MAX_DEPTH} levels."
_TAG_PREFIX = "tag:yaml.org,2002:"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "a mapping",
    type(None): "null",
}


class Entry(NamedTuple):
    key: Node
    value: Node


def _has_tag(node: Node, *names: str) -> bool:
    return str(node.tag).removeprefix(_TAG_PREFIX) in names


def _is_whole(value: float) -> bool:
    return value.is_integer() and abs(value) < 2**63


class YamlReader:
    """Parses the file at ``path``. Every error is a ``ValueError`` that names it."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        with open(path, "rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        # Text copied from a web page can contain one, and it is invisible in an editor.
        has_no_break_space = "\N{NO-BREAK SPACE}".encode() in content
        self._hint = " The file contains a no-break space, which is not a space in YAML." * has_no_break_space
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH
        try:
            self.root: Node | None = self._yaml.compose(content)
        except MaxDepthExceededError as error:
            raise self._make_error_at(error.problem_mark, _DEPTH_MESSAGE) from error
        except MarkedYAMLError as error:
            # An unclosed bracket or quote is noticed later than the line on which it was opened.
            context = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
            mark = error.problem_mark or error.context_mark
            raise self._make_error_at(mark, f"invalid YAML: {error.problem}{context}.") from error
        # The library leaks the others for an unknown %YAML version and for an escape that is no character.
        except (YAMLError, AssertionError, KeyError, OverflowError, ValueError) as error:
            raise ValueError(f"{path} is not valid YAML in UTF-8 or UTF-16: {error}") from error
        self._expanded_size = 0
        if self.root is not None:
            self._check_limits(self.root)

    def make_error(self, node: Node, message: str) -> ValueError:
        return self._make_error_at(node.start_mark, message)

    def _make_error_at(self, mark: StreamMark, message: str) -> ValueError:
        return ValueError(f"{self.path}, line {mark.line + 1}: {message}{self._hint}")

    def _check_limits(self, node: Node, depth: int = 1) -> None:
        """Aliases can make a small file expand exponentially, or refer to itself."""
        self._expanded_size += 1 + (len(node.value) if isinstance(node, ScalarNode) else 0)
        if self._expanded_size > MAX_EXPANDED_SIZE:
            raise self.make_error(node, f"aliases expand the file beyond {MAX_EXPANDED_SIZE:,} characters.")
        if depth > MAX_DEPTH:
            raise self.make_error(node, _DEPTH_MESSAGE)
        if not isinstance(node, ScalarNode):
            for child in node.value if isinstance(node, SequenceNode) else (n for pair in node.value for n in pair):
                self._check_limits(child, depth + 1)

    @staticmethod
    def is_mapping(node: Node) -> bool:
        return isinstance(node, MappingNode)

    def read_entries(self, node: Node | None) -> dict[str, Entry]:
        """A mapping's entries, merge keys resolved, by each key as it is spelled: ``1.10`` is not ``1.1``."""
        if node is None or (isinstance(node, ScalarNode) and _has_tag(node, "null")):
            return {}
        if not isinstance(node, MappingNode) or not _has_tag(node, "map"):
            raise self.make_error(node, "expected a mapping, as in 'one_step: {n_steps: 1}'.")
        entries: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self.make_error(key, "a key must be a name.")
            if key.value in entries:
                first_line = entries[key.value].key.start_mark.line + 1
                raise self.make_error(key, f"duplicate key {key.value!r}, first given on line {first_line}.")
            entries[key.value] = Entry(key, value)
            if _has_tag(key, "merge"):
                for source in reversed(value.value) if isinstance(value, SequenceNode) else [value]:
                    merged |= self.read_entries(source)
        return merged | {name: entry for name, entry in entries.items() if not _has_tag(entry.key, "merge")}

    def read_value(
        self, node: Node, name: str, types: Types = (), entry_types: Mapping[str, Types] | None = None
    ) -> object:
        """
        :param name: The key that the value belongs to, for errors
        :param types: What the value must be, or be convertible to
        :param entry_types: The same for the entries of a mapping, by key
        """
        value: object
        if isinstance(node, ScalarNode):
            value = self._read_scalar(node, name, types)
        elif isinstance(node, SequenceNode):
            value = [self.read_value(child, name) for child in node.value]
        else:
            value = {
                self._read_key(entry.key): self.read_value(entry.value, key, (entry_types or {}).get(key, ()))
                for key, entry in self.read_entries(node).items()
            }
        if types and type(value) not in types and not (type(value) is int and float in types):
            expected = " or ".join(_TYPE_NAMES[allowed] for allowed in types)
            raise self.make_error(node, f"{name} must be {expected}, got {value!r:.80}.")
        return value

    def _read_key(self, node: Node) -> object:
        return self._construct_scalar(node) if _has_tag(node, "int") else node.value

    def _construct_scalar(self, node: Node) -> object:
        if _has_tag(node, "str", "timestamp", "value"):
            return node.value
        if not _has_tag(node, "null", "bool", "int", "float"):
            raise self.make_error(node, f"the tag {node.tag} is not supported.")
        try:
            value = self._yaml.constructor.construct_object(node)
        except (ValueError, LookupError, YAMLError) as error:
            raise self.make_error(node, f"{node.value!r:.80} is not a valid {node.tag}.") from error
        if isinstance(value, int) and abs(value) >= 2**63:
            raise self.make_error(node, f"{node.value:.80} does not fit in 64 bits.")
        return value

    def _read_scalar(self, node: ScalarNode, name: str, types: Types) -> object:
        value, is_plain = self._construct_scalar(node), node.style is None
        if isinstance(value, str):
            word = value.lower()
            if word in _BOOLEANS and bool in types:
                return _BOOLEANS[word]
            # As strings, "false" and off would both count as true.
            if word in _BOOLEANS and not types and (is_plain or word in ("true", "false")):
                raise self.make_error(
                    node,
                    f"{name} has the ambiguous value {value!r}: write true or false without quotes, or quote "
                    "any other string.",
                )
            if value == "None" and is_plain:
                return None
            if (int in types or float in types) and _NUMBER_PATTERN.fullmatch(value):
                value = float(value)
        if type(value) is int and value in (0, 1) and bool in types:
            return bool(value)
        # YAML reads 1e5 as a float, where a count is meant.
        if isinstance(value, float) and _is_whole(value) and (int in types if types else "e" in node.value.lower()):
            return int(value)
        return value
