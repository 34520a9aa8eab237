"""The protocol as a set of descriptors. Two releases of flwr cannot be imported side by side."""

import functools
import subprocess
from pathlib import Path

from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool


class Schema:
    def __init__(self, encoded_set):
        self._pool = DescriptorPool()
        files = [
            self._pool.AddSerializedFile(file.SerializeToString())
            for file in FileDescriptorSet.FromString(encoded_set).file
        ]
        # By names such as Fleet/PullMessages.
        self.rpcs = {
            f"{service.name}/{method.name}": method
            for file in files
            if file.package == "flwr.proto"
            for service in file.services_by_name.values()
            for method in service.methods
        }

    def message(self, name):
        return message_factory.GetMessageClass(
            self._pool.FindMessageTypeByName(f"flwr.proto.{name}")
        )

    def request(self, rpc):
        return message_factory.GetMessageClass(self.rpcs[rpc].input_type)

    def response(self, rpc):
        return message_factory.GetMessageClass(self.rpcs[rpc].output_type)


@functools.cache
def schema_of(release):
    # -P keeps this directory, whose module names are commonplace, off the import path.
    command = [release.bin / "python", "-P", Path(__file__).with_name("dump_schema.py")]
    return Schema(subprocess.check_output(command))
