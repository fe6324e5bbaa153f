"""Lets torch.compiler.save_cache_artifacts and load_cache_artifacts carry our cache's entries."""

import functools
import hashlib
from typing import Any

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

from torch_fuser._library import native


@CacheArtifactFactory.register
class _Entry(CacheArtifact):
    """The file of a graph or a kernel, which holds its own key and checksum."""

    def populate_cache(self) -> None:
        native.import_entry(self.content)

    @staticmethod
    def type() -> str:
        return "torch_fuser"


def _record_used_entries() -> None:
    """All, if any is new: PyTorch loads only what the last save added to the bundle."""
    entries: list[CacheArtifact] = [
        _Entry(hashlib.sha256(content).hexdigest(), content)
        for content in native.export_used_entries()
    ]
    if any(entry not in CacheArtifactManager._seen_artifacts for entry in entries):
        CacheArtifactManager._seen_artifacts.update(entries)
        CacheArtifactManager._new_cache_artifacts[_Entry.type()] = entries


@functools.cache
def carry_entries() -> None:
    """From now on, saving adds what this process has used. A call can compile kernels at any time.

    Inductor saves bundles of its own from a fresh manager, and those must not need this package.
    """
    serialize, users_bundle = CacheArtifactManager.serialize, CacheArtifactManager._serializer

    def with_ours() -> Any:
        if CacheArtifactManager._serializer is users_bundle:
            _record_used_entries()
        return serialize()

    CacheArtifactManager.serialize = staticmethod(with_ours)  # type: ignore[method-assign]
