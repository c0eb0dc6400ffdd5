"""A study's finished replications, in a folder of plain arrays.

`study.json` holds the format's version, the key and the factors. Each `cell-C-from-I-to-J.npz`
holds replications I to J − 1 of cell C as `leaf-0`, `leaf-1` and so on, and the `fingerprint` of
the program that made them. A file gets its name only once it is whole, so a kill spoils nothing.
"""

import json
import os
import pathlib
import re
import uuid
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from .fingerprints import array_digest, digest, key_free
from .replication import Replication

FORMAT = 1

_MANIFEST = "study.json"
_UNFINISHED = ".partial"
_SEGMENT = re.compile(r"cell-(\d+)-from-(\d+)-to-(\d+)\.npz")


def identity(replication: Replication) -> str:
    """A digest of all that the bits of a replication's results depend on."""
    stages = [(stage.fingerprint.digest, stage.chunk, stage.on_cpu) for stage in replication.stages]
    names = jax.tree.leaves_with_path(replication.structure.unflatten(replication.shapes))
    values = map(array_digest, jax.tree.leaves(replication.shared))
    return digest(repr([stages, [jax.tree_util.keystr(path) for path, _ in names], *values]))


class Checkpoint:
    """Nothing is written before `open`, which should follow the `check` of every stored cell."""

    def __init__(self, folder: str | os.PathLike[str], key: Array, factors: dict[str, Any]) -> None:
        self.folder = pathlib.Path(folder)
        self.manifest = {
            "format": FORMAT,
            "key": [str(key.dtype), np.asarray(key_free(key)).tolist()],
            # It changes what a key draws, and no traced program shows it.
            "jax_threefry_partitionable": jax.threefry_partitionable.value,
            "factors": [[name, list(map(repr, levels))] for name, levels in factors.items()],
        }
        if self.folder.is_file():
            raise self._refusal("is a file")
        names = [path.name for path in self.folder.glob("*")]
        if _MANIFEST in names:
            self._check_manifest()
        elif not all(name.endswith(_UNFINISHED) or name.startswith(".") for name in names):
            raise self._refusal("holds other files")
        self.spans: dict[int, list[tuple[int, int]]] = {}
        for match in filter(None, map(_SEGMENT.fullmatch, names)):
            cell, start, stop = map(int, match.groups())
            self.spans.setdefault(cell, []).append((start, stop))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"`checkpoint`={str(self.folder)!r} {reason}. Pass a new folder.")

    def _check_manifest(self) -> None:
        try:
            stored = dict(json.loads((self.folder / _MANIFEST).read_text()))
        except (ValueError, TypeError):
            raise self._refusal(f"has a {_MANIFEST} that is not a study's") from None
        for name, value in self.manifest.items():
            if stored.get(name) != value:
                raise self._refusal(f"is from a study with other `{name}`: {stored.get(name)}")

    def _path(self, cell: int, start: int, stop: int) -> pathlib.Path:
        return self.folder / f"cell-{cell}-from-{start}-to-{stop}.npz"

    def _segments(self, cell: int, names: list[str]) -> Iterator[tuple[int, list[np.ndarray]]]:
        """These arrays of each file, in order. A damaged file is skipped, and so computed again."""
        for start, stop in sorted(self.spans.get(cell, [])):
            try:
                with self._path(cell, start, stop).open("rb") as file, np.load(file) as stored:
                    arrays = [stored[name] for name in names]
            except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
                continue
            yield start, arrays

    def check(self, cell: int, replication: Replication) -> None:
        expected = identity(replication)
        if any(str(stored) != expected for _, (stored,) in self._segments(cell, ["fingerprint"])):
            raise self._refusal(
                "is from another `replicate`, or from one that was traced in another precision, "
                "for other devices, or by another version of JAX or of this package"
            )

    def open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / _MANIFEST).exists():
            text = json.dumps(self.manifest, indent=1)
            self._write(self.folder / _MANIFEST, lambda file: file.write(text.encode()))

    def load(self, cell: int, leaves: list[np.ndarray]) -> int:
        """Fill the leaves' first rows, and say how many every host has."""
        done, n_reps = 0, len(leaves[0])
        for start, arrays in self._segments(cell, [f"leaf-{i}" for i in range(len(leaves))]):
            if start <= done < n_reps:
                for leaf, array in zip(leaves, arrays, strict=True):
                    # NumPy stores bfloat16 as bytes.
                    leaf[start : start + len(array)] = array[: n_reps - start].view(leaf.dtype)
                done = max(done, min(start + len(arrays[0]), n_reps))
        if jax.process_count() > 1:
            return int(multihost_utils.process_allgather(np.uint32(done)).min())
        return done

    def save(self, cell: int, fingerprint: str, leaves: list[np.ndarray], span: range) -> None:
        arrays: Any = {f"leaf-{i}": leaf[span.start : span.stop] for i, leaf in enumerate(leaves)}
        path = self._path(cell, span.start, span.stop)
        self._write(path, lambda file: np.savez(file, fingerprint=fingerprint, **arrays))

    def _write(self, path: pathlib.Path, write: Callable[[IO[bytes]], Any]) -> None:
        unfinished = self.folder / f"{uuid.uuid4().hex}{_UNFINISHED}"  # Hosts may share the folder.
        with unfinished.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
