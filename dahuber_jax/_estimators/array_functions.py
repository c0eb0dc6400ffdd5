"""Running a function that is written for both NumPy and JAX arrays.

Concrete data goes through NumPy, so a new shape compiles nothing but the fits inside.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.meshes import with_automatic_axes
from .._runtime.policy import is_off_host
from .._runtime.precision import AnyArray, host_dtype, jax_dtype
from .._runtime.programs import program

T = TypeVar("T")


@program
def _compiled(static: tuple[Callable[..., Any], Hashable], arguments: tuple[Any, ...]) -> Any:
    function, options = static
    with jax.numpy_rank_promotion("allow"):
        return with_automatic_axes(lambda _, arrays: function(options, *arrays), (), arguments)


def needs_jax(*arguments: Any) -> bool:
    return any(map(is_off_host, jax.tree.leaves(arguments)))


def run_on_arrays(
    function: Callable[..., T], options: Hashable, data: Sequence[AnyArray], *arguments: Any
) -> T:
    """`function(options, *arguments)`, with every leaf in the precision of `data`.

    The function may broadcast freely, and make NaN without a warning. The result is JAX's if any
    leaf is.
    """
    if needs_jax(arguments):
        cast = jax.tree.map(lambda leaf: jnp.asarray(leaf, jax_dtype(*data)), arguments)
        return _compiled((function, options), cast)
    cast = jax.tree.map(lambda leaf: np.asarray(leaf, host_dtype(*data)), arguments)
    with np.errstate(all="ignore"):
        result = jax.tree.map(lambda leaf: np.asarray(leaf)[()], function(options, *cast))
    like = next((v for v in jax.tree.leaves(arguments) if isinstance(v, jax.Array)), None)
    if like is None:
        return result
    return jax.device_put(result, *like.devices() if like.committed else ())
