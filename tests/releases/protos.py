"""Compares proto/flower/ with the descriptors of any release. See scripts/compare-protos.

Names of messages and fields do not travel, so each call's messages are walked by field number.
"""

import subprocess
import sys

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from harness import UMBEL, Release
from harness.wire.schema import Schema, schema_of
from releases.matrix import NIGHTLY, SERVED

# Umbel reads these out of object bodies and envelopes, so no call leads to them.
NESTED_AS_BYTES = ("Message", "ConfigRecord", "MetricRecord")
# The answers that some releases get in place of those that the service declares.
EARLIER_ANSWERS = {
    "Control/ListNodes": ([23], "EarlierListNodesResponse"),
    "Control/ListFederations": ([24, 25, 26], "EarlierListFederationsResponse"),
    "Control/ShowFederation": ([24, 25, 26], "EarlierShowFederationResponse"),
}
# And the requests.
LATER_REQUESTS = {"ServerAppIo/SendAppHeartbeat": (range(24, 30), "AppToken")}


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


def paired_fields(ours, theirs, minor=None):
    def variant(table, name):
        minors, message = table.get(name, ([], None))
        return minor in minors and ours.message(message).DESCRIPTOR

    for name, rpc in ours.rpcs.items():
        twin = theirs.rpcs.get(name)
        if "ServerAppIo/PullTaskInput" in theirs.rpcs:
            # These releases make the newer calls under the old name, with a header that says so.
            renamed = name.replace("Runtime/", "ServerAppIo/")
            twin = None if name.startswith("ServerAppIo/") else theirs.rpcs.get(renamed)
        request = variant(LATER_REQUESTS, name) or rpc.input_type
        yield from fields_below(f"{name} request", request, twin and twin.input_type)
        answer = variant(EARLIER_ANSWERS, name) or rpc.output_type
        yield from fields_below(f"{name} response", answer, twin and twin.output_type)
    for name in NESTED_AS_BYTES:
        messages = (schema.message(name).DESCRIPTOR for schema in (ours, theirs))
        yield from fields_below(name, *messages)


def conflicts(ours, release):
    theirs = schema_of(release)
    for name in ours.rpcs.keys() & theirs.rpcs.keys():
        if ours.rpcs[name].server_streaming != theirs.rpcs[name].server_streaming:
            yield f"{name} streams on one side only in {release}"
    for path, field, twin in paired_fields(ours, theirs, release.minor):
        if twin and not agree(field, twin):
            yield f"{path} is {kind(field)}, but {kind(twin)} in {release}"


def unmatched(ours, releases):
    """What we declare and none of these has."""
    # A message serves calls of several releases, so a field need not be found under each call.
    names = set(ours.rpcs) | {field.full_name for _, field, _ in paired_fields(ours, ours)}
    for theirs in map(schema_of, releases):
        names -= theirs.rpcs.keys()
        names -= {field.full_name for _, field, twin in paired_fields(ours, theirs) if twin}
    return names


def unserved(ours, release):
    """Its calls that we lack, of the services that we have."""
    services = {name.split("/")[0] for name in ours.rpcs}
    aliases = {name.replace("Runtime/", "ServerAppIo/") for name in ours.rpcs}
    lacking = schema_of(release).rpcs.keys() - ours.rpcs.keys() - aliases
    return sorted(name for name in lacking if name.split("/")[0] in services)


def main(versions):
    ours = Schema(our_descriptors())
    releases = [*map(Release, versions)] or [*SERVED, NIGHTLY]
    problems = []
    for release in releases:
        problems += conflicts(ours, release.installed())
        if versions:
            print(f"Calls of {release} that are not served:", *unserved(ours, release), sep="\n  ")
    if not versions:
        problems += [f"{name} is in no release" for name in sorted(unmatched(ours, releases))]
    print("\n".join(problems) or "Nothing that Umbel declares is at odds with it.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
