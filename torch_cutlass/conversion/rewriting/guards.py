"""What a graph assumes of its module, as lines of Python that check it at each call."""

from dataclasses import dataclass
from typing import Any

from ...nn.converted.interception import only_runs_forward, why_all_are_intercepted
from ..code import define


@dataclass(frozen=True)
class Known:
    """An object that the module or a function's globals lead to, and the way there.

    `template` is an expression with a field for each of `parts`, or for the one object `root`.
    """

    value: Any
    template: str
    parts: tuple["Known", ...] = ()
    root: Any = None


class Guards:
    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._variables: dict[str, str] = {}
        self._constants: dict[str, Any] = {}
        self._skipped: dict[str, None] = {}

    def expression(self, known: Known) -> str:
        fields = map(self.variable, known.parts) if known.root is None else [self.name(known.root)]
        expression = known.template.format(*fields)
        return self._variables.get(expression, expression)

    def variable(self, known: Known) -> str:
        if (expression := self.expression(known)).isidentifier():
            return expression
        name = self._variables[expression] = f"v{len(self._variables)}"
        self._lines[f"{name} = {expression}"] = None
        return name

    def name(self, constant: object) -> str:
        names = (name for name, each in self._constants.items() if each is constant)
        name = next(names, f"c{len(self._constants)}")
        self._constants[name] = constant
        return name

    def require(self, condition: str, known: Known, *constants: object) -> None:
        """`condition` has a field for `known`, and then one for each constant."""
        text = condition.format(self.variable(known), *map(self.name, constants))
        self._lines[f"if not ({text}): return None"] = None

    def skip_call(self, module: Known) -> None:
        """The graph does not call `module`, so no hook or patch may wait for that call."""
        self._skipped[self.variable(module)] = None

    def function(self, parameters: list[str], result: str) -> Any:
        """A function of `self` and `parameters` that gives `result`, or None if a guard fails."""
        condition = f"{self.name(why_all_are_intercepted)}()"
        if self._skipped:
            condition += f" or not {self.name(only_runs_forward)}({', '.join(self._skipped)})"
        lines = [*self._lines, f"return None if {condition} else {result}"]
        return define(["self", *parameters], lines, self._constants)
