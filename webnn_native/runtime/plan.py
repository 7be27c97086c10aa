"""An execution plan: steps that run one after another, and hand their results on."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ..ir.data_types import Array
from ..ir.weights import Weight
from .executable import Executable

Slot = Hashable  # Stands for one value of a plan.


class Step(NamedTuple):
    """`inputs` and `outputs` map the executable's own names to slots."""

    executable: Executable
    inputs: Mapping[str, Slot]
    outputs: Mapping[str, Slot]


class Plan(Executable):
    """Each intermediate value is freed after its last use. An output may be an input, or one of the `constants`."""

    def __init__(
        self,
        inputs: Mapping[str, Slot],
        steps: Sequence[Step],
        outputs: Mapping[str, Slot],
        constants: Mapping[Slot, Weight],
    ) -> None:
        self._inputs, self.steps, self._outputs, self._constants = inputs, steps, outputs, constants
        self._made = {slot for step in steps for slot in step.outputs.values()}
        last_use = {
            s: index for index, step in enumerate(steps) for s in (*step.inputs.values(), *step.outputs.values())
        }
        kept = set(outputs.values())
        self._freed_after: list[list[Slot]] = [[] for _ in steps]
        for slot, index in last_use.items():
            if slot not in kept:
                self._freed_after[index].append(slot)

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        held = {slot: weight.array() for slot, weight in self._constants.items()}
        held.update((slot, inputs[name]) for name, slot in self._inputs.items())
        for step, freed in zip(self.steps, self._freed_after):
            results = step.executable.run({name: held[slot] for name, slot in step.inputs.items()})
            held.update((slot, results.pop(name)) for name, slot in step.outputs.items())
            for slot in freed:
                del held[slot]
        outputs, given = {}, set()
        for name, slot in self._outputs.items():
            outputs[name] = held[slot] if slot in self._made and slot not in given else held[slot].copy()
            given.add(slot)
        return outputs
