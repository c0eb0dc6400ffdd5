"""A caller's replication as a traced program, which runs a block of replications in chunks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._numerics import control
from .._runtime.pieces import piece_length
from .jaxprs import Fingerprint, fingerprint, key_free, one_matrix_at_a_time

_CPU_CHUNK_BYTES = 2**18
_CPU_BLOCK_BYTES = 2**24


def _array_bytes(jaxpr: Any) -> Iterator[int]:
    """The size of each array that a program computes."""
    for equation in control.equations_of(jaxpr):
        for variable in equation.outvars:
            if hasattr(variable.aval, "dtype"):
                yield math.prod(variable.aval.shape) * variable.aval.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Replication:
    """The program, apart from the arrays that it closes over, so that it can key a compilation."""

    jaxpr: Any = dataclasses.field(compare=False)
    fingerprint: Fingerprint
    chunk: int  # Replications that run in lockstep. Results do not depend on it beyond rounding.
    capacity: int  # The most that one call runs.

    @staticmethod
    def trace(
        replicate: Callable[..., Any], key: Array, point: tuple[Any, ...], chunk: int | None
    ) -> tuple["Replication", list[Any], Any]:
        """The program, the arrays that it closes over, and the shapes of one result."""
        # JAX would reuse its trace of `replicate` itself, even if it reads a changed global.
        anew = jax.make_jaxpr(lambda *arguments: replicate(*arguments), return_shape=True)
        closed, shapes = anew(key, *point)
        largest = max([64, *_array_bytes(closed.jaxpr)])
        # A replication holds several arrays of the largest size at once.
        chunk = chunk or piece_length(largest * (1 if control.on_cpu() else 4), _CPU_CHUNK_BYTES)
        chunks = max(1, _CPU_BLOCK_BYTES // (largest * chunk)) if control.on_cpu() else 1
        jaxpr = closed.jaxpr.replace(
            constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars]
        )
        return Replication(jaxpr, fingerprint(jaxpr), chunk, chunk * chunks), closed.consts, shapes

    def one(self, constants: list[Any], key: Array, point: Any, index: Array) -> list[Array]:
        arguments = (jax.random.fold_in(key, index), *jax.tree.leaves(point))
        return jax.core.eval_jaxpr(self.jaxpr, [], *constants, *arguments)

    def several(self, constants: list[Any], key: Array, point: Any, indices: Array) -> list[Array]:
        """The replications with these indices, in lockstep."""
        one = functools.partial(self.one, constants, key, point)

        def run(indices: Array) -> list[Array]:
            if len(indices) == 1:  # Alone, a replication's branches are real branches.
                return [leaf[None] for leaf in one(indices[0])]
            return jax.vmap(one)(indices)

        return one_matrix_at_a_time(run, indices) if control.on_cpu() else run(indices)

    def block(
        self, constants: list[Any], key: Array, point: Any, first: Array, count: Array
    ) -> list[Array]:
        """Replications `first` onward. The leading `count` rows of each result are filled."""

        def fill(i: Array, results: list[Array]) -> list[Array]:
            start = i * jnp.uint32(self.chunk)
            indices = first + start + jnp.arange(self.chunk, dtype=jnp.uint32)
            parts = self.several(constants, key, point, indices)
            pairs = zip(results, map(key_free, parts), strict=True)
            return [lax.dynamic_update_slice_in_dim(whole, part, start, 0) for whole, part in pairs]

        outputs = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in self.jaxpr.outvars]
        plain = [jax.eval_shape(key_free, output) for output in outputs]
        empty = [jnp.zeros((self.capacity, *leaf.shape), leaf.dtype) for leaf in plain]
        return lax.fori_loop(jnp.uint32(0), (count + (self.chunk - 1)) // self.chunk, fill, empty)
