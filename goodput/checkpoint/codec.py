"""Plain Python values as JSON, with their tensors set aside.

JSON's own types stand for themselves. Anything else is `{"$": TAG, "v": ...}`. Decoding builds only the
types listed here, so a stored file cannot run code unless the script has opted in to pickles.
"""

import base64
import math
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any

import torch
from torch import Tensor

from goodput.errors import StateError

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_FACTORIES: dict[str, type] = {cls.__name__: cls for cls in (int, float, list, dict, set, str)}
_FROM_TEXT: dict[str, type] = {"float": float, "complex": complex, "device": torch.device, "path": PosixPath}
_TAGS = {cls: tag for table in (_SEQUENCES, _MAPPINGS, _FROM_TEXT) for tag, cls in table.items()}


def tensor_mark(key: str, tensor: Tensor) -> dict[str, Any]:
    """What stands in the JSON where a tensor was."""
    mark: dict[str, Any] = {"$": "tensor", "v": key}
    if not tensor.is_cpu:
        mark["device"] = tensor.device.type
    return mark


class Encoder:
    """Adds the tensors that it meets to `tensors`, each under its path of keys joined by dots."""

    def __init__(self, tensors: dict[str, Tensor], *, allow_pickle: bool = False) -> None:
        self.tensors = tensors
        self._allow_pickle = allow_pickle

    def encode(self, value: Any, key: str) -> Any:
        cls = type(value)
        if value is None or cls is int or cls is bool or (cls is float and math.isfinite(value)):
            return value
        if isinstance(value, Tensor):
            while key in self.tensors:  # "a.b" beside "a": {"b": ...}
                key += "'"
            self.tensors[key] = value
            return tensor_mark(key, value)
        if cls is str:
            return value if value.isascii() else self._text(value)
        if cls is dict and "$" not in value and all(type(name) is str and name.isascii() for name in value):
            return {name: self.encode(item, f"{key}.{name}") for name, item in value.items()}
        if cls is list:
            return self._items(value, key)
        return self._tagged(value, key)

    def _tagged(self, value: Any, key: str) -> dict[str, Any]:
        cls = type(value)
        tag = _TAGS.get(cls)
        if tag in _SEQUENCES:
            return {"$": tag, "v": self._items(value, key)}
        if tag in _MAPPINGS:
            return {"$": tag, "v": self._pairs(value, key)}
        if tag in _FROM_TEXT:
            return {"$": tag, "v": str(value)}
        if cls is defaultdict and value.default_factory in _FACTORIES.values():
            return {"$": "default_dict", "v": self._pairs(value, key), "of": value.default_factory.__name__}
        if cls is deque:
            return {"$": "deque", "v": self._items(value, key), "maxlen": value.maxlen}
        if cls is range:
            return {"$": "range", "v": [value.start, value.stop, value.step]}
        if cls is bytes:
            return {"$": "bytes", "v": _base64(value)}
        if cls is torch.dtype:
            return {"$": "dtype", "v": str(value).removeprefix("torch.")}
        numpy = sys.modules.get("numpy")
        if numpy and (cls is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind not in "OV":
            data = torch.from_numpy(numpy.array(value, order="C").reshape(-1).view("uint8"))
            shape = value.shape if cls is numpy.ndarray else None
            return {"$": "numpy", "v": self.encode(data, key), "dtype": value.dtype.str, "shape": shape}
        if self._allow_pickle:
            return {"$": "pickle", "v": _base64(pickle.dumps(value))}
        raise StateError(
            f"{key} is a {cls.__module__}.{cls.__qualname__}, which is neither plain data nor a tensor. "
            "Attach it under its own name if it has state_dict(); else convert it, or pass allow_pickle=True"
        )

    def _items(self, items: Any, key: str) -> list[Any]:
        return [self.encode(item, f"{key}.{index}") for index, item in enumerate(items)]

    def _pairs(self, mapping: Any, key: str) -> list[Any]:
        return [[self.encode(k, key), self.encode(item, f"{key}.{k}")] for k, item in mapping.items()]

    @staticmethod
    def _text(text: str) -> dict[str, Any]:
        # A file name that is not UTF-8 holds lone surrogates, which JSON cannot carry.
        return {"$": "text", "v": _base64(text.encode(errors="surrogatepass"))}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


class Decoder:
    """`fetch(mark, like)` supplies each tensor; `like` is what the live state has in its place, if any."""

    def __init__(self, fetch: Callable[[dict[str, Any], Any], Tensor], *, allow_pickle: bool = False) -> None:
        self._fetch = fetch
        self._allow_pickle = allow_pickle

    def decode(self, stored: Any, like: Any = None) -> Any:
        """Lists and dicts in `like` are refilled rather than replaced, so references to them stay good."""
        if isinstance(stored, list):
            return _refill(like, self._items(stored, like))
        if not isinstance(stored, dict):
            return stored
        if "$" not in stored:
            return _refill(like, {name: self.decode(item, _at(like, name)) for name, item in stored.items()})
        tag, value = stored["$"], stored["v"]
        if tag == "tensor":
            return self._fetch(stored, like)
        if tag in _SEQUENCES:
            return _refill(like, _SEQUENCES[tag](self._items(value, like)))
        if tag in _MAPPINGS:
            return _refill(like, _MAPPINGS[tag](self._pairs(value, like)))
        if tag in _FROM_TEXT:
            try:
                return _FROM_TEXT[tag](value)
            except RuntimeError as error:  # from torch.device
                raise ValueError(error) from None
        return self._special(tag, value, stored, like)

    def _special(self, tag: str, value: Any, stored: dict[str, Any], like: Any) -> Any:
        match tag:
            case "default_dict":
                return _refill(like, defaultdict(_FACTORIES[stored["of"]], self._pairs(value, like)))
            case "deque":
                return _refill(like, deque(self._items(value, None), stored["maxlen"]))
            case "range":
                return range(*value)
            case "bytes":
                return base64.b64decode(value)
            case "text":
                return base64.b64decode(value).decode(errors="surrogatepass")
            case "dtype" if isinstance(dtype := vars(torch).get(value), torch.dtype):
                return dtype
            case "numpy":
                array = self.decode(value).numpy().view(stored["dtype"])
                return array[0] if stored["shape"] is None else _refill(like, array.reshape(stored["shape"]))
            case "pickle" if self._allow_pickle:
                return pickle.loads(base64.b64decode(value))
            case "pickle":
                raise StateError(
                    "the stored state holds a pickle, which can run code; "
                    "if you trust it, pass allow_pickle=True to attach, or --allow-pickle to export"
                )
        raise StateError(f"the stored state holds a value of the unknown kind {tag!r}")

    def _items(self, items: list[Any], like: Any) -> list[Any]:
        return [self.decode(item, _at(like, index)) for index, item in enumerate(items)]

    def _pairs(self, pairs: list[Any], like: Any) -> dict[Any, Any]:
        named = ((self.decode(name), item) for name, item in pairs)
        return {name: self.decode(item, _at(like, name)) for name, item in named}


def _at(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    if isinstance(container, list | tuple) and isinstance(key, int) and key < len(container):
        return container[key]
    return None


def _refill(live: Any, value: Any) -> Any:
    if isinstance(live, dict) and isinstance(value, dict):
        live.clear()
        for name, item in value.items():  # not `update`, which a Counter takes as counts to add
            live[name] = item
    elif type(live) is not type(value):
        return value
    elif isinstance(live, list | deque):
        live.clear()
        live.extend(value)
    elif isinstance(live, set):
        live.clear()
        live.update(value)
    elif hasattr(live, "dtype") and (live.shape, live.dtype) == (value.shape, value.dtype):
        live[...] = value
    else:
        return value
    return live


def tensor_marks(stored: Any) -> list[dict[str, Any]]:
    """Every tensor that an encoded value refers to."""
    if isinstance(stored, dict) and stored.get("$") == "tensor":
        return [stored]
    children = stored.values() if isinstance(stored, dict) else stored if isinstance(stored, list) else ()
    return [mark for child in children for mark in tensor_marks(child)]
