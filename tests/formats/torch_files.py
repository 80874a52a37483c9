"""Writes PyTorch's two file layouts with the standard pickler, so that the tests need no PyTorch."""

import collections
import contextlib
import dataclasses
import io
import pickle
import sys
import types
import zipfile
from unittest import mock

import numpy as np

torch = types.ModuleType("torch")
torch._utils = types.ModuleType("torch._utils")


def named(module, name):
    """A class that pickles as `module.name`."""
    if not hasattr(module, name):
        setattr(module, name, type(name, (), {"__module__": module.__name__}))
    return getattr(module, name)


@dataclasses.dataclass(eq=False)
class Storage:
    values: np.ndarray

    @property
    def kind(self):
        kinds = {"float32": "Float", "float16": "Half", "int64": "Long", "complex64": "ComplexFloat"}
        return named(torch, kinds.get(self.values.dtype.name, "Untyped") + "Storage")

    @property
    def count(self):
        return self.values.nbytes if "Untyped" in self.kind.__name__ else self.values.size


@dataclasses.dataclass
class Made:
    """Pickles as a call of `function`."""

    function: object
    arguments: tuple = ()
    state: object = None

    def __reduce__(self):
        return self.function, self.arguments, self.state


def view(storage, offset, shape, strides, **flags):
    arguments = (storage, offset, shape, strides, False, collections.OrderedDict())
    if "Untyped" in storage.kind.__name__:
        return Made(
            named(torch._utils, "_rebuild_tensor_v3"), (*arguments, named(torch, storage.values.dtype.name))
        )
    return Made(named(torch._utils, "_rebuild_tensor_v2"), (*arguments, flags) if flags else arguments)


def tensor(array):
    array = np.array(array, order="C")
    return view(Storage(array), 0, array.shape, tuple(step // array.itemsize for step in array.strides))


def parameter(array):
    return Made(named(torch._utils, "_rebuild_parameter"), (tensor(array), True, collections.OrderedDict()))


def module(parameters=(), buffers=(), modules=(), unsaved=()):
    parts = {"_parameters": dict(parameters), "_buffers": dict(buffers), "_modules": dict(modules)}
    return Made(
        named(torch, "Module"), (), {"training": True, "_non_persistent_buffers_set": set(unsaved), **parts}
    )


def save(path, value, *, legacy=False, protocol=2, compression=zipfile.ZIP_STORED, byteorder="little"):
    storages = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, found):
            if isinstance(found, Storage):
                key = storages.setdefault(found, str(len(storages)))
                identity = ("storage", found.kind, key, "cuda:0", found.count, *[None] * legacy)
                return identity if protocol else str(identity)

    pickled = io.BytesIO()
    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": torch._utils}):
        Pickler(pickled, protocol).dump(value)
    with contextlib.ExitStack() as stack:
        if legacy:
            file = stack.enter_context(path.open("wb"))
            for part in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}):
                pickle.dump(part, file, protocol)
            file.write(pickled.getvalue() + pickle.dumps(list(storages.values()), protocol))
            for storage in storages:
                file.write(storage.count.to_bytes(8, "little") + storage.values.tobytes())
        else:
            archive = stack.enter_context(zipfile.ZipFile(path, "w", compression))
            archive.writestr("archive/data.pkl", pickled.getvalue())
            archive.writestr("archive/byteorder", byteorder)
            for storage, key in storages.items():
                values = storage.values.byteswap() if byteorder == "big" else storage.values
                archive.writestr(f"archive/data/{key}", values.tobytes())
    return path
