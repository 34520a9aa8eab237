"""Protobuf fields, for the calls of Umbel's own APIs, which flwr has no messages for."""

from collections import defaultdict

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet


def _varint(value):
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def bytes_field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def number_field(number, value):
    return _varint(number << 3) + _varint(int(value))


def read_fields(body):
    """The values of each field, by its number. A nested message stays encoded."""
    fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(body)):
        fields[field.field_number].append(field.data)
    return fields
