"""The mixture of experts that takes the place of an MLP."""

import re
from typing import NamedTuple

from samebits.backends.program import Expert, Program, Value, Weight
from samebits.errors import StartupError
from samebits.models.naming import Place

_NAME = re.compile(r"(?P<module>.+)\.experts\.(?P<expert>\d+)\.(?P<part>\w+)\.weight")


class Experts(NamedTuple):
    module: str
    parts: tuple[str, str, str]  # What the family calls gate, up and down.
    number: int
    num_active: int
    width: int
    renormalize: bool

    def add(self, program: Program, residual: Value, x: Value, index: int) -> Value:
        if self.num_active > self.number:
            raise StartupError(f"config.json: num_experts_per_tok exceeds the {self.number} experts")
        name = f"model.layers.{index}.{self.module}"
        router = Weight(f"{name}.gate.weight", (self.number, x.width))
        experts = tuple(self._expert(f"{name}.experts.{each}", x.width) for each in range(self.number))
        return program.add_mixture(residual, x, router, experts, self.num_active, self.renormalize)

    def _expert(self, name: str, hidden: int) -> Expert:
        gate, up, down = (f"{name}.{part}.weight" for part in self.parts)
        shape = self.width, hidden
        return Expert(Weight(gate, shape), Weight(up, shape), Weight(down, shape[::-1]))

    def places(self, weight: Weight) -> list[Place]:
        """Published checkpoints have a tensor for each matrix. In memory, transformers stacks them."""
        if not (match := _NAME.fullmatch(weight.name)):
            return [Place(weight)]
        name, (rows, columns) = match["module"], weight.shape
        if match["part"] == self.parts[2]:
            stack = Weight(f"{name}.experts.down_proj", (self.number, rows, columns))
        else:
            stack = Weight(f"{name}.experts.gate_up_proj", (self.number, 2 * rows, columns))
        first_row = rows if match["part"] == self.parts[1] else 0
        return [Place(weight), Place(stack, matrix=int(match["expert"]), first_row=first_row)]
