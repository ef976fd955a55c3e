"""TensorFlow's TensorProto, as `tf.io.serialize_tensor` writes it, read without TensorFlow."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from qdp_jax._readers.arrays import from_array
from qdp_jax._readers.files import File
from qdp_jax._readers.reader import Reader, Refusal, Selection, check_size

SUFFIXES = (".pb",)

# By TensorFlow's number for a type: its NumPy type, and the field that lists values of it.
_TYPES: dict[int, tuple[Any, str]] = {
    1: (np.float32, "float_val"),
    2: (np.float64, "double_val"),
    3: (np.int32, "int_val"),
    4: (np.uint8, "int_val"),
    5: (np.int16, "int_val"),
    6: (np.int8, "int_val"),
    8: (np.complex64, "scomplex_val"),
    9: (np.int64, "int64_val"),
    10: (np.bool_, "bool_val"),
    14: (jnp.bfloat16, "half_val"),
    17: (np.uint16, "int_val"),
    18: (np.complex128, "dcomplex_val"),
    19: (np.float16, "half_val"),
    22: (np.uint32, "uint32_val"),
    23: (np.uint64, "uint64_val"),
}
_VALUE_FIELDS = {
    "float_val": (5, "float"),
    "double_val": (6, "double"),
    "int_val": (7, "int32"),
    "scomplex_val": (9, "float"),
    "int64_val": (10, "int64"),
    "bool_val": (11, "bool"),
    "dcomplex_val": (12, "double"),
    "half_val": (13, "int32"),
    "uint32_val": (16, "uint32"),
    "uint64_val": (17, "uint64"),
}


def open_file(file: File, selection: Selection) -> Reader:
    try:
        from google.protobuf.message import DecodeError
    except ImportError as error:
        raise ImportError(
            f"Reading {file.name} needs protobuf: install qdp-jax[protobuf]."
        ) from error

    if file.size >= 2**31:
        raise Refusal(f"a protocol buffer must be smaller than 2 GiB, got {file.size:,} bytes.")
    with file.open() as handle:
        try:
            tensor = _message_class().FromString(handle.read())
        except DecodeError as error:
            raise ValueError(error) from error
    if tensor.dtype not in _TYPES or tensor.shape.unknown_rank:
        raise Refusal(
            f"expected one TensorProto of numbers, with a known shape; got type {tensor.dtype}."
        )
    shape = tuple(dim.size for dim in tensor.shape.dim)
    values = _values(tensor)
    if values.size == 1 and not tensor.content and min(shape, default=0) > 0:
        check_size(shape[0], math.prod(shape[1:]))
        return from_array(np.broadcast_to(values, shape), selection)  # As a constant is written.
    if min(shape, default=0) < 0 or math.prod(shape) != values.size:
        raise Refusal(f"it declares the shape {shape}, but holds {values.size} values.")
    return from_array(values.reshape(shape), selection)


def _values(tensor: Any) -> np.ndarray:
    scalar, field = _TYPES[tensor.dtype]
    dtype = np.dtype(scalar)
    if content := tensor.content:
        return np.frombuffer(content, dtype)
    kind = _VALUE_FIELDS[field][1]
    listed = np.array(getattr(tensor, field), "float32" if kind == "float" else kind)
    if field == "half_val":  # These are bit patterns.
        return listed.astype(np.uint16).view(dtype)
    return listed.view(dtype) if dtype.kind == "c" else listed.astype(dtype)


@functools.cache
def _message_class() -> Any:
    """The fields of TensorProto that matter here, in a pool apart from TensorFlow's own."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    schema = descriptor_pb2.FileDescriptorProto(name="tensor.proto", syntax="proto3")
    constants = descriptor_pb2.FieldDescriptorProto
    single, repeated = constants.LABEL_OPTIONAL, constants.LABEL_REPEATED
    messages = {
        "Dim": [("size", 1, "int64", single)],
        "Shape": [("dim", 2, "Dim", repeated), ("unknown_rank", 3, "bool", single)],
        "Tensor": [
            ("dtype", 1, "int32", single),
            ("shape", 2, "Shape", single),
            ("content", 4, "bytes", single),
            *((name, number, kind, repeated) for name, (number, kind) in _VALUE_FIELDS.items()),
        ],
    }
    for message, fields in messages.items():
        added = schema.message_type.add(name=message)
        for name, number, kind, label in fields:
            field = added.field.add(name=name, number=number, label=label)
            if kind in messages:
                field.type, field.type_name = constants.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(constants, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Tensor"))
