"""Takes over the lookup and the saving of AOTAutograd's cache, for one trace on this thread.

Its entries hold what its wrappers need at run time, and we use those. Its key names no backend, and
its files have neither a checksum nor a rule on who may write them, so we use neither.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch._functorch._aot_autograd.autograd_cache import (
    AOTAutogradCache,
    should_use_local_autograd_cache,
)
from torch._inductor.output_code import OutputCode

from torch_fuser._library import KNOWS_AOT_AUTOGRAD


class Store(Protocol):
    def look_up(self, inputs: Sequence[Any], config: Any) -> Callable[..., Any] | None: ...
    def keep_entry(self, entry: Any) -> None: ...


_store: contextvars.ContextVar[Store | None] = contextvars.ContextVar("store", default=None)


def is_enabled() -> bool:
    return KNOWS_AOT_AUTOGRAD and should_use_local_autograd_cache()


class Compiled(OutputCode):
    """A function in the form that an entry holds. It is pickled empty: we store the recipe."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._boxed_call = True  # on the object, since wrappers copy only its own attributes

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self._run(inputs)

    def __reduce__(self) -> Any:
        return Compiled, (None,)

    def post_compile(self, *_: Any, **__: Any) -> None:
        """There is nothing to add."""


@functools.cache
def _install() -> None:
    their_load, their_save = AOTAutogradCache.try_load, AOTAutogradCache.save

    def try_load(module: Any, inputs: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if (store := _store.get()) is None:
            return their_load(module, inputs, config, *args, **kwargs)
        return store.look_up(inputs, config)

    def save(key: str, entry: Any, remote: bool) -> None:
        store = _store.get()
        return their_save(key, entry, remote) if store is None else store.keep_entry(entry)

    AOTAutogradCache.try_load = staticmethod(try_load)  # type: ignore[assignment]
    AOTAutogradCache.save = staticmethod(save)  # type: ignore[method-assign]


@contextlib.contextmanager
def using(store: Store) -> Iterator[None]:
    _install()
    token = _store.set(store)
    config: Any = torch._functorch.config
    try:
        with config.patch(force_autograd_cache=True, bundled_autograd_cache=True):
            yield
    finally:
        _store.reset(token)
