"""PyTorch files, zip and legacy, and plain pickles of arrays."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxrt.errors import CheckpointError
from jaxrt.formats.archive import Archive
from jaxrt.formats.checkpoint import Contents
from jaxrt.formats.limits import check_count, check_depth, check_header
from jaxrt.formats.pickled_numpy import as_bytes, numpy_value
from jaxrt.formats.pickled_torch import Storage, torch_view, view_tensor
from jaxrt.formats.pickles import Call, Name, unpickle
from jaxrt.formats.span import Cursor, Memory, Span
from jaxrt.formats.tree import add_leaf, named_leaves

PICKLE = "data.pkl"

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DICTS = {"builtins.dict", "__builtin__.dict", "collections.OrderedDict", "collections.defaultdict"}
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")

Entries = Iterable[tuple[Any, Any]]


def read_archive(archive: Archive, name: str) -> Contents:
    folder = name.removesuffix(PICKLE)
    pickled = archive.open(name)
    if archive.members[name].compress_type:
        check_header(pickled.size)
        pickled = Memory(pickled.source.path, pickled.read()).span()
    root = unpickle(Cursor(pickled, buffered=1 << 16), Storage.from_id)
    big_endian = (
        f"{folder}byteorder" in archive.members and archive.open(f"{folder}byteorder").head(3) == b"big"
    )
    return _contents(root, pickled, lambda key: archive.open(f"{folder}data/{key}"), big_endian)


def read_pickle(span: Span) -> Contents:
    """A legacy file, which is five pickles and then the storages, or else one plain pickle."""
    cursor = Cursor(span, buffered=1 << 16)
    first = unpickle(cursor, _no_storage)
    if first != _LEGACY_MAGIC:
        contents = _contents(first, span, _no_storage, False)
        if not contents.tensors:
            raise CheckpointError("it is a pickle with no tensors or arrays in it")
        return contents
    root, storages = _read_legacy(cursor)
    return _contents(root, span, storages.__getitem__, False)


def _no_storage(key: Any) -> Any:
    raise CheckpointError("it is a PyTorch pickle without the storages that it refers to")


def _read_legacy(cursor: Cursor) -> tuple[Any, dict[str, Span]]:
    widths: dict[str, int] = {}

    def persistent(persistent_id: Any) -> Any:
        storage = Storage.from_id(persistent_id)
        if isinstance(storage, Storage):
            widths.setdefault(storage.key, storage.dtype.numpy.itemsize)
        return storage

    _version, _system, root, keys = (unpickle(cursor, persistent) for _ in range(4))
    keys = [_spelled(key) for key in keys]
    return root, {key: cursor.skip(cursor.number("<q") * widths[key], "a storage") for key in keys}


def _contents(root: Any, pickled: Span, storage: Callable[[str], Span], big_endian: bool) -> Contents:
    # Objects are placeholders, and are searched only if the file has no other tensors: it is a whole model.
    for children in (_children, _object_children):
        contents, has_views = Contents("pytorch"), False
        leaves = list(named_leaves(root, children))
        check_count(sum(isinstance(leaf, Call) and leaf.name.startswith("torch._") for _, leaf in leaves))
        for name, leaf in leaves:
            leaf = _unwrapped(leaf)
            if not isinstance(leaf, Call | Name):
                add_leaf(contents, name, leaf)
            elif isinstance(leaf, Name):
                contents.skipped[name] = f"the pickled name {leaf}"
            elif view := torch_view(leaf):
                has_views = True
                contents.add(view_tensor(name, view, storage(view.storage.key), big_endian))
            elif (value := numpy_value(leaf)) is not None:
                add_leaf(contents, name, value)
            elif inline := _inline_storage(leaf, pickled):
                has_views = True
                contents.add(view_tensor(name, *inline, big_endian))
            else:
                contents.skipped[name] = f"a pickled {leaf.name}"
        contents.framework = "torch" if has_views else None
        if contents.tensors:
            break
    return contents


def _inline_storage(call: Call, pickled: Span) -> tuple[Any, Span] | None:
    """`pickle.dump` puts each storage in a small legacy file of its own."""
    match call.arguments:
        case (Call(function=Name("torch.storage", "_load_from_bytes"), arguments=(data,)), *rest):
            cursor = Cursor(Memory(pickled.source.path, bytes(as_bytes(data))).span())
            unpickle(cursor, _no_storage)
            storage, spans = _read_legacy(cursor)
            view = torch_view(Call(call.function, (storage, *rest)))
            return (view, spans[storage.key]) if view else None
    return None


def _unwrapped(node: Any, depth: int = 0) -> Any:
    """The tensor inside a parameter, a tensor subclass or a tensor from another device."""
    if isinstance(node, Call):
        check_depth(depth)
        match node.name, node.arguments:
            case "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type", (
                make,
                _,
                arguments,
                _,
            ):
                return _unwrapped(Call(make, arguments), depth + 1)
            case name, (inner, *_) if name.startswith(
                (
                    "torch._utils._rebuild_parameter",
                    "torch._utils._rebuild_device_tensor",
                    "torch.nn.parameter.",
                )
            ):
                return _unwrapped(inner, depth + 1)
    return node


def _children(node: Any) -> Entries | None:
    if isinstance(node, list | tuple):
        return enumerate(node)
    return _entries(node) if isinstance(node, Call) and node.name in _DICTS else None


def _entries(call: Call) -> Entries:
    # Python 2 gave an OrderedDict its entries as an argument.
    given = call.arguments[0] if call.arguments and isinstance(call.arguments[0], list) else ()
    return ((_spelled(key), value) for pairs in (given, call.entries) for key, value in pairs)


def _object_children(node: Any) -> Entries | None:
    """Also an object's entries and attributes. A module's are named as in its `state_dict`."""
    if not isinstance(node, Call) or node.name in _DICTS:
        return _children(node)
    if node.entries or node.items:
        return _entries(node) if node.entries else enumerate(node.items)
    if not (isinstance(node.state, Call) and node.state.name in _DICTS):
        return None
    return _attributes(node.state)


def _attributes(state: Call) -> Entries:
    attributes = dict(_entries(state))
    if not all(isinstance(attributes.get(part), Call) for part in _MODULE_PARTS):
        yield from attributes.items()
        return
    unsaved = attributes.get("_non_persistent_buffers_set") or Call(None)
    hidden = {_spelled(key) for key in (unsaved.arguments[0] if unsaved.arguments else unsaved.items)}
    for part in _MODULE_PARTS:
        yield from ((key, value) for key, value in _entries(attributes[part]) if key not in hidden)


def _spelled(key: Any, nested: bool = False) -> str:
    """A key as text. A tuple is a path, as in Flax's flattened dicts."""
    if isinstance(key, tuple) and not nested and len(key) <= 100:
        return ".".join(_spelled(part, nested=True) for part in key)
    if isinstance(key, bytes):
        return key.decode(errors="replace")
    if key is None or isinstance(key, str | int | float):
        return str(key)
    return f"<{key.name if isinstance(key, Call) else type(key).__name__}>"
