"""Writes GGUF files with the `gguf` library."""

import gguf

from tests.worker.weights.gguf.make_fixtures import fixture


def write_file(path, metadata, tensors=None):
    """`tensors` maps a name to an array and its type. A key whose value is None is left out."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        # llama.cpp wants a lone integer unsigned.
        writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 else kind)
    for name, tensor in (tensors or {}).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(path, metadata=None, tensors=None, name="mistral-Q4_0"):
    """Writes a fixture again, with these keys and tensors in place of its own."""
    reader = gguf.GGUFReader(fixture(name))
    fields = {key: it.contents() for key, it in reader.fields.items() if "GGUF." not in key}
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    return write_file(path, fields | (metadata or {}), stored | (tensors or {}))
