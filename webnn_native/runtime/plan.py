"""An execution plan: steps that run one after another, and hand their results on."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ..ir.weights import Weight
from .buffer import Buffer
from .executable import Buffers, Executable

Slot = Hashable  # Stands for one value of a plan.


class Invocation(NamedTuple):
    """`inputs` and `outputs` map the executable's own names to slots."""

    executable: Executable
    inputs: Mapping[str, Slot]
    outputs: Mapping[str, Slot]


class Plan(Executable):
    """An intermediate value stays on the device that made it, and is freed after its last use.

    An output may be an input, or one of the `constants`.
    """

    def __init__(
        self,
        inputs: Mapping[str, Slot],
        steps: Sequence[Invocation],
        outputs: Mapping[str, Slot],
        constants: Mapping[Slot, Weight],
    ) -> None:
        self._inputs, self.steps, self._outputs, self._constants = inputs, steps, outputs, constants
        self.output_names = outputs.keys()
        self._made_by = {slot: index for index, step in enumerate(steps) for slot in step.outputs.values()}
        self._last_use = {
            s: index for index, step in enumerate(steps) for s in (*step.inputs.values(), *step.outputs.values())
        } | dict.fromkeys(outputs.values(), len(steps))
        self._freed_after: list[list[Slot]] = [[] for _ in steps]
        for slot, index in self._last_use.items():
            if index < len(steps):
                self._freed_after[index].append(slot)

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        held = {slot: Buffer(weight.array()) for slot, weight in self._constants.items()}
        held.update((slot, inputs[name]) for name, slot in self._inputs.items())
        needed_until: dict[Buffer, int] = {}
        for slot, buffer in held.items():
            needed_until[buffer] = max(needed_until.get(buffer, 0), self._last_use.get(slot, 0))
        # A step writes straight into an output's buffer, unless that is a donated input which is still needed.
        owners = {self._outputs[name]: buffer for name, buffer in outputs.items()}
        for slot, buffer in owners.items():
            if slot in self._made_by and needed_until.get(buffer, 0) <= self._made_by[slot]:
                held[slot] = buffer
        for step, freed in zip(self.steps, self._freed_after):
            step.executable.dispatch(
                {name: held[slot] for name, slot in step.inputs.items()},
                {name: held.setdefault(slot, Buffer()) for name, slot in step.outputs.items()},
            )
            for slot in freed:
                del held[slot]
        results = []
        for name, buffer in outputs.items():
            slot = self._outputs[name]
            is_own = held[slot] is buffer or (slot in self._made_by and owners[slot] is buffer)
            results.append(held[slot] if is_own else Buffer(held[slot].read()))
        for buffer, result in zip(outputs.values(), results):
            buffer.take(result)
