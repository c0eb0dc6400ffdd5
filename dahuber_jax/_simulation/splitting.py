"""Cutting a replication into its draws and its estimators, so that cells can share either part.

Cells that differ in their noise then compile the estimators once, which is most of the wait. Cells
that differ only in numbers compile nothing new.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from .._runtime import unstable
from .._runtime.unstable import Equation, Jaxpr, is_literal
from .lapack import LAPACK

Variable = Any

_SOLVING = LAPACK | {"while", "sort", "top_k"}  # Operations that mark an estimator.


class Part(NamedTuple):
    """A program that takes the values in `shared`, and then those of one replication."""

    program: Jaxpr
    shared: list[Any]


def _variables(atoms: Any) -> list[Variable]:
    return [atom for atom in atoms if not is_literal(atom)]


def _is_estimator(equation: Equation) -> bool:
    names = unstable.operations_in(equation)
    return bool(names & _SOLVING) and "random_bits" not in names


def _drawn(equations: list[Equation], index: Variable) -> set[Variable] | None:
    """What depends on the index before the first estimator does; `None` if there is none."""
    drawn = {index}
    for equation in equations:
        if drawn.intersection(_variables(equation.invars)):
            if _is_estimator(equation):
                return drawn
            drawn.update(equation.outvars)
    return None


def _part(
    closed: Jaxpr, values: dict[Variable, Any], given: Collection[Variable], outputs: list[Any]
) -> tuple[Part, list[Variable]]:
    """The program that computes `outputs` from the `given` variables, and those that it takes."""
    needed, equations = set(_variables(outputs)), []
    for equation in reversed(closed.eqns):
        if any(result in needed and result not in given for result in equation.outvars):
            needed.update(_variables(equation.invars))
            equations.append(equation)
    values = dict(values)

    def as_input(atom: Any) -> Any:
        # Integers stay, since they may bound a loop.
        if not is_literal(atom) or atom.aval.dtype.kind != "f":
            return atom
        variable = unstable.new_variable(atom.aval)
        values[variable] = np.asarray(atom.val, atom.aval.dtype)
        return variable

    equations = [e.replace(invars=list(map(as_input, e.invars))) for e in reversed(equations)]
    # In order of first use, which is the same wherever the operations are.
    used = dict.fromkeys(_variables([*(atom for e in equations for atom in e.invars), *outputs]))
    shared, own = [v for v in used if v in values], [v for v in used if v in given]
    program = unstable.with_body(closed, inputs=shared + own, equations=equations, outputs=outputs)
    return Part(program, [values[variable] for variable in shared]), own


def whole(closed: Jaxpr, arguments: list[Any]) -> list[Part]:
    """A program, with its constants and `arguments` as the shared values."""
    body = unstable.body_of(closed)
    inputs = [*body.constvars, *body.invars]
    program = unstable.with_body(closed, inputs=inputs, equations=body.eqns, outputs=body.outvars)
    return [Part(program, [*closed.consts, *arguments])]


def split(closed: Jaxpr, arguments: list[Any]) -> list[Part]:
    """The parts of a program of `arguments` and an index. Each gives what the next one takes."""
    if closed.effects or not unstable.IS_ADMITTED:  # Printing, say, must keep its order.
        return whole(closed, arguments)
    body = unstable.body_of(closed)
    known, index = [*body.constvars, *body.invars[:-1]], body.invars[-1]
    values = dict(zip(known, [*closed.consts, *arguments], strict=True))
    parts: list[Part] = []
    outputs = body.outvars
    for given in filter(None, (_drawn(body.eqns, index), {index})):
        part, outputs = _part(closed, values, given, outputs)
        if not outputs:  # The results do not depend on the key.
            return whole(closed, arguments)
        parts.insert(0, part)
    return parts
