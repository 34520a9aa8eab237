"""Run by a release's own Python: writes its protocol to stdout as a FileDescriptorSet."""

import importlib
import pkgutil
import sys
import typing

import flwr.proto
from google.protobuf.descriptor_pb2 import FileDescriptorSet


def add_runtime_service(files):
    """HTTP releases have no such service in their protos, only routes and a client."""
    from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
    from flwr.supercore.runtime.runtime_http_client import RuntimeHttpClient

    imports = [file.name for file in files]
    file = files.add(name="routes.proto", package="flwr.proto", syntax="proto3", dependency=imports)
    service = file.service.add(name="Runtime")
    for (_, path), request in PROTOBUF_REQUEST_TYPES.items():
        if path.startswith("/v1/runtime/"):
            name = path.removeprefix("/v1/runtime/").title().replace("-", "")
            response = typing.get_type_hints(getattr(RuntimeHttpClient, name))["return"]
            service.method.add(
                name=name,
                input_type=f".{request.DESCRIPTOR.full_name}",
                output_type=f".{response.DESCRIPTOR.full_name}",
            )


def add_with_imports(files, descriptor):
    if all(file.name != descriptor.name for file in files):
        for dependency in descriptor.dependencies:
            add_with_imports(files, dependency)
        files.add().ParseFromString(descriptor.serialized_pb)


def main():
    schema = FileDescriptorSet()
    for module in pkgutil.iter_modules(flwr.proto.__path__, "flwr.proto."):
        if module.name.endswith("_pb2"):
            add_with_imports(schema.file, importlib.import_module(module.name).DESCRIPTOR)
    services = {service.name for file in schema.file for service in file.service}
    if not services & {"Runtime", "ServerAppIo"}:
        add_runtime_service(schema.file)
    sys.stdout.buffer.write(schema.SerializeToString())


if __name__ == "__main__":
    main()
