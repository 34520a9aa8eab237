"""The kinds of objects that popular libraries make. None of these libraries is imported here."""

from __future__ import annotations

import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ...app.sources import RUNNER_PACKAGE
from .attributes import INSTANCE, read_attributes, write_attributes
from .kind import (
    COPIED,
    HANDLE,
    VALUE,
    Kind,
    UnsavableError,
    attribute_dict,
    by_key,
    names_of,
    package_of,
)
from .pickling import Copy, bytes_of, tensor_of

_DMATRIX_FIELDS = ("label", "weight", "base_margin", "label_lower_bound", "label_upper_bound")


def _read_tensor(tensor: Any) -> Any:
    grad = tensor.grad if tensor.is_leaf else None
    raw = Copy(bytes_of(tensor)) if tensor.numel() else None
    state = raw, tensor.dtype, tuple(tensor.shape), grad, tensor.requires_grad
    return (*state, list(tensor._backward_hooks.values())) if tensor._backward_hooks else state


def read_moved_tensor(tensor: Any) -> Any:
    """It has other memory than at the start, which may be on another device or shared."""
    return tensor.detach(), *_read_tensor(tensor)[1:]


def _write_tensor(tensor: Any, state: Any) -> None:
    content, dtype, shape, grad, requires_grad, *hooks = state
    if sys.modules["torch"].is_tensor(content):
        tensor.data = content
    else:
        empty = tensor.new_empty(shape, dtype=dtype) if content is None else None
        values = (tensor_of(content).view(dtype) if empty is None else empty).reshape(shape)
        is_broadcast = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride()))
        if (tuple(tensor.shape), tensor.dtype) == (shape, dtype) and not is_broadcast:
            tensor.data.copy_(values)
        else:
            tensor.data = values.to(tensor.device)
    if tensor.is_leaf:
        tensor.requires_grad, tensor.grad = requires_grad, grad
    if hooks:
        (tensor._backward_hooks or {}).clear()
        for hook in hooks[0]:
            tensor.register_hook(hook)


def _read_loader(loader: Any) -> dict[str, Any]:
    if getattr(loader, "_iterator", None) is not None:
        raise UnsavableError("its persistent workers have generators in other processes")
    return read_attributes(loader)


def _values(variables: Any) -> list[Any]:
    return [np.asarray(each.numpy()) for each in variables]


def _assign(variables: Any, values: list[Any]) -> None:
    if len(variables) != len(values):
        raise UnsavableError(f"a Keras object has {len(variables)} variables, not {len(values)}")
    for variable, value in zip(variables, values):
        variable.assign(value)


def _is_data(thing: object) -> bool:
    if isinstance(thing, (list, tuple, dict)):
        return all(map(_is_data, thing.values() if isinstance(thing, dict) else thing))
    return isinstance(thing, (int, float, np.ndarray, np.generic, np.random.Generator))


def _added_by_app(keras_object: Any) -> dict[str, Any]:
    """What a subclass keeps in Python, beside its variables."""
    if package_of(type(keras_object)) == "keras":
        return {}
    state = {}
    for name, value in vars(keras_object).items():
        if not name.startswith("_") and name not in ("built", "compiled") and _is_data(value):
            # Keras wraps containers in classes of its own.
            is_wrapped = isinstance(value, (list, dict))
            state[name] = (
                (list if isinstance(value, list) else dict)(value) if is_wrapped else value
            )
    return state


def _weights_of(optimizer: Any) -> list[Any] | None:
    """It makes its variables at its first step, for the weights that it is then given."""
    return list(optimizer._trainable_variables) if optimizer and optimizer.built else None


def _read_optimizer(optimizer: Any) -> Any:
    return _weights_of(optimizer), _values(optimizer.variables)


def _write_optimizer(optimizer: Any, state: Any) -> None:
    weights, values = state
    if weights is not None and not optimizer.built:
        optimizer.build(weights)
    _assign(optimizer.variables, values)


def _reduce_optimizer(optimizer: Any) -> Any:
    config = sys.modules["keras"].optimizers.serialize(optimizer)
    return _new_optimizer, (config,), _read_optimizer(optimizer), None, None, _write_optimizer


def _new_optimizer(config: Any) -> Any:
    return importlib.import_module("keras").optimizers.deserialize(config)


def _held_by_layer(layer: Any) -> Any:
    variables = [(f".variables[{at}]", it) for at, it in enumerate(_state_variables(layer))]
    return [*variables, (".optimizer", getattr(layer, "optimizer", None))]


def _state_variables(layer: Any) -> list[Any]:
    """With those of dropout's generators. Keras resets the metrics whenever it uses them."""
    seeds = [it.state for each in layer._flatten_layers() for it in each._seed_generators]
    return [*layer.weights, *seeds]


def _read_layer(layer: Any) -> Any:
    layers, optimizer = layer._flatten_layers(), getattr(layer, "optimizer", None)
    is_compiled = getattr(layer, "compiled", False)
    compiled = {**layer.get_compile_config(), "optimizer": None} if is_compiled else None
    return {
        "shapes": layer.get_build_config() if layer.built else None,
        "layers": [(each.trainable, _added_by_app(each)) for each in layers],
        "variables": _state_variables(layer),
        "compiled": compiled,
        "optimizer": optimizer,
        "weights": _weights_of(optimizer),
    }


def _write_layer(layer: Any, state: Any) -> None:
    if state["shapes"] and not layer.built:
        layer.build_from_config(state["shapes"])
    for each, (is_trainable, added) in zip(layer._flatten_layers(), state["layers"]):
        if each.trainable != is_trainable:
            each.trainable = is_trainable
        for name, value in added.items():
            setattr(each, name, value)
    if state["compiled"] and state["optimizer"] is not getattr(layer, "optimizer", None):
        config = sys.modules["keras"].saving.deserialize_keras_object(state["compiled"])
        layer.compile(**{**config, "optimizer": state["optimizer"]})
    # A variable that the layer had from the start restores itself. The others are copies.
    pairs = [it for it in zip(_state_variables(layer), state["variables"]) if it[0] is not it[1]]
    _assign([own for own, _ in pairs], _values(copy for _, copy in pairs))
    if pairs and state["weights"]:
        optimizer, originals = state["optimizer"], {id(copy): own for own, copy in pairs}
        weights = [originals.get(id(each), each) for each in state["weights"]]
        optimizer.built or optimizer.build(weights)
        places = {optimizer._var_key(each): place for place, each in enumerate(weights)}
        optimizer._trainable_variables, optimizer._trainable_variables_indices = weights, places


def _read_tf_dataset(dataset: Any) -> None:
    if "Shuffle" in type(dataset).__name__ and not dataset._reshuffle_each_iteration:
        return
    steps = [it for each in dataset._functions() for it in each.function.graph.get_operations()]
    names = [type(dataset).__name__, *(step.type for step in steps if step._is_stateful)]
    if any(word in name for name in names for word in ("Random", "Shuffle", "PyFunc")):
        raise UnsavableError("TensorFlow keeps the state of its shuffling or drawing to itself")


def _read_dmatrix(matrix: Any) -> Any:
    """Its features cannot be changed."""
    return {name: matrix.get_float_info(name) for name in _DMATRIX_FIELDS}


def _write_dmatrix(matrix: Any, state: Any) -> None:
    for name, values in state.items():
        if not np.array_equal(values, matrix.get_float_info(name), equal_nan=True):
            is_per_row = values.size > matrix.num_row()
            shape = (matrix.num_row(), -1) if is_per_row else (-1,)
            matrix.set_info(**{name: values.reshape(shape)})


def _reduce_dmatrix(matrix: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        matrix.save_binary(path := Path(folder, "matrix.buffer"))
        return _load_dmatrix, (path.read_bytes(),)


def _load_dmatrix(content: bytes) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "matrix.buffer")).write_bytes(content)
        return importlib.import_module("xgboost").DMatrix(path)


def _read_hdf5(part: Any) -> None:
    if part and part.file.mode != "r":
        raise UnsavableError("it is an HDF5 file that is open for writing")


TENSOR = Kind(
    read=_read_tensor,
    write=_write_tensor,
    is_bulky=True,
    hidden=lambda it: [
        *attribute_dict(it),
        *by_key(enumerate((it._backward_hooks or {}).values())),
    ],
)
_VARIABLE = Kind(
    read=lambda variable: _values([variable])[0],
    write=lambda variable, value: variable.assign(value),
    is_bulky=True,
)
# It never changes, and may be far too large to copy.
_CONSTANT = Kind()
_BY_NAME = {
    "flwr.Array": COPIED,
    "flwr.Parameters": COPIED,
    "flwr.GridClientProxy": VALUE,
    f"{RUNNER_PACKAGE}.ScriptProxy": VALUE,
    "torch.Tensor": TENSOR,
    "torch.Generator": Kind(
        read=lambda own: own.get_state(), write=lambda own, state: own.set_state(state)
    ),
    "torch.DataLoader": Kind(INSTANCE.children, _read_loader, write_attributes),
    "torch.SummaryWriter": HANDLE,
    **dict.fromkeys(["torch.device", "torch.dtype", "torch.layout", "torch.memory_format"], VALUE),
    "keras.Variable": _VARIABLE,
    "keras.Layer": Kind(_held_by_layer, _read_layer, _write_layer),
    "keras.BaseOptimizer": Kind(
        read=_read_optimizer, write=_write_optimizer, is_bulky=True, reduce=_reduce_optimizer
    ),
    "keras.Metric": Kind(
        read=lambda metric: _values(metric.variables),
        write=lambda metric, values: _assign(metric.variables, values),
    ),
    "tensorflow.Variable": _VARIABLE,
    "tensorflow.Generator": Kind(lambda generator: [(".state", generator.state)]),
    "tensorflow.DatasetV2": Kind(
        lambda dataset: [(f"<{at}>", it) for at, it in enumerate(dataset._inputs())],
        _read_tf_dataset,
        lambda *_: None,
    ),
    "tensorflow.SummaryWriter": HANDLE,
    **dict.fromkeys(["tensorflow.DType", "tensorflow.TensorShape"], VALUE),
    "tensorflow.EagerTensor": Kind(read=lambda tensor: tensor.numpy(), is_bulky=True),
    "xgboost.DMatrix": Kind(
        read=_read_dmatrix, write=_write_dmatrix, is_bulky=True, reduce=_reduce_dmatrix
    ),
    **dict.fromkeys(
        ["pyarrow._PandasConvertible", "pyarrow.Schema", "pyarrow.DataType"], _CONSTANT
    ),
    "h5py.HLObject": Kind(read=_read_hdf5, write=lambda *_: None),
    "matplotlib.Artist": COPIED,
    "_regex.Pattern": VALUE,
    "multiprocessing.BaseContext": HANDLE,
}


def kind_of_class(cls: type) -> Kind | None:
    names = names_of(cls)
    return next((kind for name, kind in _BY_NAME.items() if name in names), None)
