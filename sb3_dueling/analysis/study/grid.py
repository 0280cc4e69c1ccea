"""Expands the lists in one variant of a study file into a grid of variants."""

import math
import re
import zlib
from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from sb3_dueling.analysis.study.yaml_reader import Types, YamlReader

MAX_VARIANTS = 1000
_LABEL_PATTERN = re.compile(r"[\w.+-]{0,31}[\w+-]")


class GridPoint(NamedTuple):
    """
    :param suffix: Appended to the variant's name; empty outside a grid
    :param node: The value, with one alternative in place of each list of them
    """

    suffix: str
    node: Node


def _is_list_of_alternatives(name: str, node: SequenceNode, types: Types) -> bool:
    """Only a list that cannot be the setting's own value."""
    if name == "train_freq":
        match node.value:
            case [ScalarNode(), ScalarNode(value=unit)] if unit.isalpha():
                return False
        return True
    if name == "net_arch" or list in types:
        return any(isinstance(child, SequenceNode) for child in node.value)
    return bool(types)


def _format_node(node: Node) -> str:
    if isinstance(node, MappingNode):
        return "_".join(_format_node(child) for pair in node.value for child in pair)
    if isinstance(node, SequenceNode):
        parts = [_format_node(child) for child in node.value]
        return ("x" if all(map(str.isdigit, parts)) else "_").join(parts)
    return node.value


def _get_label(node: Node) -> str:
    """It depends only on the value, so that runs keep their directories when a list grows."""
    label = _format_node(node) or "none"
    return label if _LABEL_PATTERN.fullmatch(label) else f"{zlib.crc32(label.encode(errors='replace')):08x}"


def list_alternatives(reader: YamlReader, name: str, node: Node, types: Types) -> list[GridPoint]:
    """The values of the setting ``name``, whose own value has one of ``types``."""
    if not (isinstance(node, SequenceNode) and _is_list_of_alternatives(name, node, types)):
        return [GridPoint("", node)]
    if not node.value:
        raise reader.make_error(node, f"the list of values for {name} is empty.")
    return [GridPoint(f"-{name}_{_get_label(child)}", child) for child in node.value]


def expand_grid(
    reader: YamlReader, node: Node, types: Mapping[str, Types], policy_types: Mapping[str, Types]
) -> list[GridPoint]:
    """
    Each combination of the alternatives in the mapping ``node``.

    :param types: Of the mapping's entries
    :param policy_types: Of the entries of its ``policy_kwargs``
    """
    entries, axes = reader.read_entries(node), []
    for name, entry in entries.items():
        axis = []
        for point in list_alternatives(reader, name, entry.value, types.get(name, ())):
            is_nested = name == "policy_kwargs" and isinstance(point.node, MappingNode)
            inner_points = (
                expand_grid(reader, point.node, policy_types, {}) if is_nested else [GridPoint("", point.node)]
            )
            axis += [GridPoint(point.suffix + inner.suffix, inner.node) for inner in inner_points]
            check_variant_count(reader, entry.key, len(axis))
        axes.append(axis)
        check_variant_count(reader, entry.key, math.prod(map(len, axes)))

    def combine_points(points: tuple[GridPoint, ...]) -> GridPoint:
        pairs = [(entry.key, point.node) for entry, point in zip(entries.values(), points, strict=True)]
        mapping = MappingNode("tag:yaml.org,2002:map", pairs, node.start_mark)
        return GridPoint("".join(point.suffix for point in points), mapping)

    return [combine_points(points) for points in product(*axes)]


def check_variant_count(reader: YamlReader, node: Node, count: int) -> None:
    if count > MAX_VARIANTS:
        raise reader.make_error(node, f"the file expands to more than {MAX_VARIANTS:,} variants.")
