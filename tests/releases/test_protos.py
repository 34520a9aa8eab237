"""proto/flower/ against the releases that the tests install. scripts/compare-protos takes all."""

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from harness import RELEASES, Release
from harness.wire.schema import Schema
from releases.protos import conflicts, our_descriptors, unmatched


def test_what_we_declare_is_at_odds_with_no_release():
    ours = Schema(our_descriptors())
    for release in (*RELEASES, Release("1.21.0"), Release("1.32.1")):
        assert list(conflicts(ours, release)) == []


def test_the_comparison_notices_a_wrong_type_number_and_call():
    descriptors = FileDescriptorSet.FromString(our_descriptors())
    (control,) = (file for file in descriptors.file if file.name == "flower/control.proto")
    messages = {message.name: message for message in control.message_type}
    messages["StopRunRequest"].field[0].type = FieldDescriptorProto.TYPE_SINT64
    messages["StreamLogsRequest"].field[0].number = 99
    empty = ".flwr.proto.Empty"
    control.service[0].method.add(name="Invented", input_type=empty, output_type=empty)
    wrong = Schema(descriptors.SerializeToString())

    for release in RELEASES:
        assert list(conflicts(wrong, release)) == [
            f"Control/StopRun request.run_id is TYPE_SINT64, but TYPE_UINT64 in {release}"
        ]
    assert unmatched(wrong, RELEASES) - unmatched(Schema(our_descriptors()), RELEASES) == {
        "flwr.proto.StreamLogsRequest.run_id",
        "Control/Invented",
    }
