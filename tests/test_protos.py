"""proto/flower/ against the descriptors of the installed releases.

Names of messages and fields do not travel, so each call's messages are walked by field number.
"""

import subprocess

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from harness import RELEASES, UMBEL
from harness.wire.schema import Schema, schema_of

# Umbel reads these out of object bodies and envelopes, so no call leads to them.
NESTED_AS_BYTES = ("Message", "ConfigRecord", "MetricRecord")


@pytest.fixture(scope="module")
def our_descriptors():
    return subprocess.check_output([UMBEL.parent / "examples" / "descriptors"])


def kind(field):
    name = FieldDescriptorProto.Type.Name(field.type)
    return f"repeated {name}" if field.is_repeated else name


def agree(ours, theirs):
    opaque = (ours.type, theirs.type) == (FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_MESSAGE)
    return ours.is_repeated == theirs.is_repeated and (ours.type == theirs.type or opaque)


def fields_below(path, ours, theirs, ancestors=()):
    """Yield the path of each of our fields, the field, and theirs of that number or None."""
    if ours in ancestors:
        return
    for field in ours.fields:
        twin = theirs and theirs.fields_by_number.get(field.number)
        field_path = f"{path}.{field.name}"
        yield field_path, field, twin
        if field.message_type:
            nested = twin and twin.message_type
            yield from fields_below(field_path, field.message_type, nested, (*ancestors, ours))


def paired_fields(ours, theirs):
    for name, rpc in ours.rpcs.items():
        twin = theirs.rpcs.get(name)
        yield from fields_below(f"{name} request", rpc.input_type, twin and twin.input_type)
        yield from fields_below(f"{name} response", rpc.output_type, twin and twin.output_type)
    for name in NESTED_AS_BYTES:
        messages = (schema.message(name).DESCRIPTOR for schema in (ours, theirs))
        yield from fields_below(name, *messages)


def differences(ours):
    problems = []
    # A message serves calls of several releases, so a field need not be found under each call.
    unmatched = set(ours.rpcs) | {field.full_name for _, field, _ in paired_fields(ours, ours)}
    for release in RELEASES:
        theirs = schema_of(release)
        for name in ours.rpcs.keys() & theirs.rpcs.keys():
            unmatched.discard(name)
            if ours.rpcs[name].server_streaming != theirs.rpcs[name].server_streaming:
                problems.append(f"{name} streams on one side only in {release}")
        for path, field, twin in paired_fields(ours, theirs):
            if twin:
                unmatched.discard(field.full_name)
                if not agree(field, twin):
                    problems.append(f"{path} is {kind(field)}, but {kind(twin)} in {release}")
    return problems + [f"{name} is in no release" for name in sorted(unmatched)]


def test_all_that_we_declare_is_in_a_release_and_at_odds_with_none(our_descriptors):
    assert differences(Schema(our_descriptors)) == []


def test_the_comparison_notices_a_wrong_type_number_and_call(our_descriptors):
    descriptors = FileDescriptorSet.FromString(our_descriptors)
    (control,) = (file for file in descriptors.file if file.name == "flower/control.proto")
    messages = {message.name: message for message in control.message_type}
    messages["StopRunRequest"].field[0].type = FieldDescriptorProto.TYPE_SINT64
    messages["StreamLogsRequest"].field[0].number = 99
    empty = ".flwr.proto.Empty"
    control.service[0].method.add(name="Invented", input_type=empty, output_type=empty)

    assert set(differences(Schema(descriptors.SerializeToString()))) >= {
        "Control/StopRun request.run_id is TYPE_SINT64, but TYPE_UINT64 in 1.22.0",
        "Control/StopRun request.run_id is TYPE_SINT64, but TYPE_UINT64 in 1.42.0",
        "flwr.proto.StreamLogsRequest.run_id is in no release",
        "Control/Invented is in no release",
    }
