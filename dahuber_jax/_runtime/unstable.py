"""Every call to JAX or XLA that they do not promise to keep, each with a plain way round it.

Releases are admitted by minor series. On a later one the package works as before, only slower.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")
Jaxpr = Any  # JAX has moved and merged its open and closed classes between series.
Equation = Any

NEWEST_SERIES = (0, 12)
_SERIES = jax.__version_info__[:2]
IS_ADMITTED = _SERIES <= NEWEST_SERIES

# From 0.11 a CPU product that asks for full precision, which it has anyway, is ten times slower.
CPU_PRECISION = "default" if _SERIES >= (0, 11) else "highest"
# From 0.12 XLA breaks a kernel up, to share its loops among threads, unless they are marked too.
KERNELS_NEED_MARKED_LOOPS = _SERIES >= (0, 12)
# From 0.12 XLA finds kernels for the safe solver by itself, as good and sooner.
LONG_CODE_NEEDS_MARKS = _SERIES < (0, 12)


def compiler_options(one_core: bool, quick: bool = False) -> dict[str, Any]:
    """XLA's options for a CPU program; with `one_core`, for one that does not share out work.

    `quick` is for a program that runs only briefly: it compiles sooner, and runs a third slower.
    """
    if not IS_ADMITTED:
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # It speeds kernels up by half.
    if _SERIES < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False  # It compiles in 60% of the time.
    if quick:
        options["xla_backend_optimization_level"] = 2
    if one_core:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return options


def call_as_kernel(function: Callable[..., T], *inputs: Any) -> T:
    """`function(*inputs)`, marked for XLA to compile as one function. Only if `IS_ADMITTED`."""
    from jax.experimental.xla_metadata import set_xla_metadata

    results = jax.jit(function)(*inputs)
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")


@functools.cache
def synchronous_cpu() -> Any:
    """A CPU device that runs programs in the calling thread, which saves 20 µs a call."""
    if not IS_ADMITTED:
        return jax.local_devices(backend="cpu")[0]
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False)
    return client.devices()[0]


def backend_has_started() -> bool:
    if not IS_ADMITTED:
        return False
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def outside_traces() -> contextlib.AbstractContextManager[None]:
    """A scope where jitted calls run at once, even if the caller is being traced."""
    return jax.core.eval_context() if IS_ADMITTED else jax.ensure_compile_time_eval()


def equations_of(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every operation of a traced program, those inside its loops and branches too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from equations_of(inner)


def rewritten(jaxpr: Jaxpr, rule: Callable[[Equation], Callable[..., Any] | None]) -> Jaxpr:
    """The program with `rule(equation)`, a function of its operands, in each equation's place.

    Where the rule gives `None`, the equation stays, and the programs inside it are rewritten.
    """

    def inner(value: Any) -> Any:
        if isinstance(value, tuple) and any(hasattr(v, "eqns") for v in value):
            return (
                type(value)(*map(inner, value))
                if hasattr(value, "_fields")
                else tuple(map(inner, value))
            )
        return rewritten(value, rule) if hasattr(value, "eqns") else value

    def replaced(equation: Equation) -> Equation:
        function = rule(equation)
        if function is None:
            return equation.replace(params={k: inner(v) for k, v in equation.params.items()})
        call = _call_of(function, tuple(variable.aval for variable in equation.invars))
        return equation.replace(primitive=call.primitive, params=call.params)

    if not any(map(rule, equations_of(jaxpr))):
        return jaxpr  # JAX lowers a program only once if it stays the same object.
    body: Jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    changed = body.replace(eqns=[replaced(equation) for equation in body.eqns])
    return changed if body is jaxpr else jaxpr.replace(jaxpr=changed)


@functools.lru_cache(256)
def _call_of(function: Callable[..., Any], operands: tuple[Any, ...]) -> Equation:
    return jax.make_jaxpr(jax.jit(function))(*operands).eqns[0]


def _lower_for(platform: str) -> Callable[..., Any]:
    def lower(context: Any, *operands: Any, traced: Jaxpr, home: str, retrace: Any) -> Any:
        program = traced if platform == home else retrace(platform)
        run = functools.partial(evaluate, program, program.consts)
        return mlir.lower_fun(run, multiple_results=True)(context, *operands)

    return lower


_by_platform = Primitive("by_platform")
_by_platform.multiple_results = True
_by_platform.def_abstract_eval(lambda *_, traced, **others: traced.out_avals)
# From 0.12 JAX would expand the program's composite operations early. Lowering it does that anyway.
_by_platform.is_high = lambda *avals, **params: False  # type: ignore[method-assign]
for _name, _platform in (("cpu", "cpu"), ("cuda", "gpu"), ("rocm", "gpu"), ("tpu", "tpu")):
    mlir.register_lowering(_by_platform, _lower_for(_platform), platform=_name)


def by_platform(function: Callable[[str, Any], T], home: str, arguments: Any) -> T:
    """`function(platform, arguments)`, for the platform that the program is lowered for.

    `lax.platform_dependent` would trace it for each. This traces it for `home`, and for another
    platform only if that is asked for. Never batch or differentiate this.
    """
    if not IS_ADMITTED:
        return function(home, arguments)
    shapes = jax.tree.map(jax.typeof, arguments)

    def trace(platform: str) -> tuple[Jaxpr, T]:
        with contextlib.nullcontext() if platform == home else jax.default_device(platform):
            return jax.make_jaxpr(functools.partial(function, platform), return_shape=True)(shapes)

    traced, result = trace(home)
    leaves = _by_platform.bind(
        *jax.tree.leaves(arguments), traced=traced, home=home, retrace=lambda p: trace(p)[0]
    )
    return jax.tree.unflatten(jax.tree.structure(result), leaves)


_retyped = Primitive("retyped")
_retyped.def_abstract_eval(
    lambda aval, *, varying: aval.update(
        manual_axis_type=jax.sharding.ManualAxisType(varying=varying)
    )
)
mlir.register_lowering(_retyped, lambda context, value, *, varying: [value])
batching.defvectorized(_retyped)
ad.deflinear2(_retyped, lambda cotangent, value, **_: [retyped(cotangent, varying_axes(value))])


def varying_axes(value: Any) -> frozenset[Hashable]:
    """Inside `shard_map`, the mesh axes along which its type says that a value differs."""
    if not IS_ADMITTED:
        return frozenset()  # The caller then passes `check_vma=False`.
    aval = value.aval if ad.is_undefined_primal(value) else jax.typeof(value)
    return aval.manual_axis_type.varying


def retyped(value: jax.Array, varying: frozenset[Hashable]) -> jax.Array:
    """The same value, said to vary along these axes. Nothing checks that."""
    return _retyped.bind(value, varying=varying)


def _transposed_linear(cotangent: Any, *operands: Any, rules: Any, structure: Any) -> list[Any]:
    point = structure.unflatten(operands)[0]
    pulled = jax.tree.leaves(rules[1](point, ad.instantiate_zeros(cotangent)))
    padded = zip(operands, [None] * (len(operands) - len(pulled)) + pulled, strict=True)
    return [value if ad.is_undefined_primal(operand) else None for operand, value in padded]


def _forward(*operands: Any, rules: Any, structure: Any) -> Any:
    return rules[0](*structure.unflatten(operands))


def _linear_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    forward = functools.partial(_forward, **params)
    return jax.jvp(forward, primals, tuple(map(ad.instantiate_zeros, tangents)))


_linear = Primitive("linear")
_linear.def_impl(_forward)
_linear.def_abstract_eval(lambda *avals, **params: avals[0])
mlir.register_lowering(_linear, mlir.lower_fun(_forward, multiple_results=False))
ad.primitive_jvps[_linear] = _linear_jvp
ad.primitive_transposes[_linear] = _transposed_linear
batching.primitive_batchers[_linear] = lambda operands, axes, **params: (
    jax.vmap(functools.partial(_forward, **params), tuple(axes))(*operands),
    0,
)


def with_transpose(
    forward: Callable[[Any, T], jax.Array], backward: Callable[[Any, Any], T], point: Any, dots: T
) -> jax.Array:
    """`forward(point, dots)`, which is linear in `dots`, with `backward` as its transpose.

    Unlike `jax.custom_vjp`, it keeps forward mode. The result is shaped like `point`'s first leaf.
    """
    if not IS_ADMITTED:
        return forward(point, dots)
    leaves, structure = jax.tree.flatten((point, dots))
    return _linear.bind(*leaves, rules=(forward, backward), structure=structure)


def evaluate(closed: Jaxpr, constants: list[Any], *arguments: Any) -> list[Any]:
    """Run a traced program, with these in place of the arrays that it closed over."""
    return jax.core.eval_jaxpr(closed.jaxpr, constants, *arguments)


_BODIES = {"while": "body_jaxpr", "scan": "jaxpr", "cond": "branches", "jit": "jaxpr"}


def with_marked_loops(closed: Jaxpr, is_body: bool = True) -> Jaxpr:
    """The program, with the body of each loop and branch as a kernel of its own."""

    def marked(equation: Equation) -> Equation:
        name, params = equation.primitive.name, equation.params
        if name not in _BODIES:
            return equation
        inner = jax.tree.map(lambda p: with_marked_loops(p, name != "jit"), params[_BODIES[name]])
        return equation.replace(params=params | {_BODIES[name]: inner})

    jaxpr = closed.jaxpr.replace(eqns=[marked(equation) for equation in closed.eqns])
    run = functools.partial(jax.core.eval_jaxpr, jaxpr, closed.consts)
    return jax.make_jaxpr(functools.partial(call_as_kernel, run) if is_body else run)(
        *closed.in_avals
    )


def partitioned(function: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """`function(own, shared)`, which each device runs on its own part of the first axis of `own`.

    The result is one matrix, in any pytree, with a row for each position on that axis.
    """
    if not IS_ADMITTED:
        return function
    from jax.experimental.custom_partitioning import custom_partitioning

    jitted = jax.jit(function)  # The callback below may close over no array.

    def partition(mesh: Any, shapes: Any, result: Any) -> tuple[Any, ...]:
        (matrix,) = jax.tree.leaves(result)
        split = jax.NamedSharding(mesh, jax.P(*matrix.sharding.spec[:1]))
        whole = jax.NamedSharding(mesh, jax.P())
        own, shared = (
            jax.tree.map(lambda _: split, shapes[0]),
            jax.tree.map(lambda _: whole, shapes[1]),
        )
        return mesh, jitted, jax.tree.map(lambda _: split, result), (own, shared)

    def call(own: Any, shared: Any) -> T:
        # In this notation the batch is the factor b, and every other axis has one of its own.
        factors = (f"f{i}" for i in itertools.count())
        operands = [["b", *itertools.islice(factors, v.ndim - 1)] for v in jax.tree.leaves(own)]
        operands += [list(itertools.islice(factors, v.ndim)) for v in jax.tree.leaves(shared)]
        rule = ", ".join(map(" ".join, operands)) + " -> b columns"
        others = [name for names in operands for name in names if name != "b"]
        by_device = custom_partitioning(lambda own, shared: jitted(own, shared))
        by_device.def_partition(
            partition, sharding_rule=rule, need_replication_factors=(*others, "columns")
        )
        return by_device(own, shared)

    return call


def operations_in(equation: Equation) -> set[str]:
    """The name of an operation, and those of all that it runs."""
    programs = [value for value in jax.tree.leaves(equation.params) if hasattr(value, "eqns")]
    return {e.primitive.name for e in itertools.chain([equation], *map(equations_of, programs))}


def body_of(jaxpr: Jaxpr) -> Jaxpr:
    """The program apart from the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def with_body(closed: Jaxpr, inputs: list[Any], equations: Any, outputs: Any) -> Jaxpr:
    """A program without constants, made of the variables and operations of `closed`."""
    body = body_of(closed).replace(constvars=[], invars=inputs, eqns=equations, outvars=outputs)
    return closed.replace(jaxpr=body, consts=[])


def is_literal(atom: Any) -> bool:
    """Whether an operand is a number written in the program, and not a variable."""
    return hasattr(atom, "val")


def new_variable(shape: Any) -> Any:
    """Only if `IS_ADMITTED`."""
    from jax.extend.core import Var

    return Var(shape)
