"""Completions in the slots of one KV cache, which share each step."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from ..decoding.sequences import Sequences
from ..model import Model
from .completion import Completion


class Batch:
    """It is for one thread at a time. A slot keeps its tokens, so the next prompt there skips those that it shares."""

    def __init__(self, model: Model, max_length: int, size: int) -> None:
        self.sequences, self.size = Sequences(model, max_length=max_length, count=size), size

    def run(self, completions: Iterable[Completion]) -> None:
        """Continuous batching: one that is done gives its slot to the next."""
        waiting = deque(completion for completion in completions if not completion.is_done)
        active: dict[int, Completion] = {}
        while waiting or active:
            while waiting and len(active) < self.size:
                completion = waiting.popleft()
                slot = self.admit(completion, (slot for slot in range(self.size) if slot not in active))
                if len(completion.ids) - len(self.sequences.tokens(slot)) > 1:
                    self.step({slot: completion})  # A prompt runs alone anyway, and now the next can copy from it.
                if not completion.is_done:
                    active[slot] = completion
            if active:
                self.step(active)
                active = {slot: completion for slot, completion in active.items() if not completion.is_done}

    def admit(self, completion: Completion, free: Iterable[int] = (0,)) -> int:
        """A free slot, with as many of its tokens as any slot has. The last one has to run, for its logits."""
        wanted = completion.ids[:-1]
        shared = [_shared_length(self.sequences.tokens(slot), wanted) for slot in range(self.size)]
        slot, source = max(free, key=shared.__getitem__), shared.index(max(shared))
        self.sequences.truncate(slot, shared[slot])
        if shared[source] > shared[slot]:
            self.sequences.copy(source, slot, shared[source])
        return slot

    def step(self, active: Mapping[int, Completion]) -> None:
        """Give each of these, in the slot that admitted it, a token or more."""
        new = {slot: completion.ids[len(self.sequences.tokens(slot)) :] for slot, completion in active.items()}
        if len(active) == 1:
            ((slot, completion),) = active.items()
            if len(new[slot]) == 1 and self._speculate(slot, completion):
                return
        for slot, logits in self.sequences.feed(new).items():
            active[slot].advance(logits[0])

    def _speculate(self, slot: int, completion: Completion) -> bool:
        """Each token is chosen from its own logits, as ever. A right guess only means that the next are at hand."""
        if completion.drafter is None or not self.sequences.rewinds_cheaply:
            return False
        if not (guesses := completion.drafter.guess(completion.tokens_left - 1)):
            return False
        rows, right = self.sequences.feed({slot: [completion.ids[-1], *guesses]}, every=True)[slot], 0
        for logits, guess in zip(rows, [*guesses, None]):
            if completion.advance(logits) != guess or completion.is_done:
                break
            right += 1
        completion.drafter.record(right)
        self.sequences.truncate(slot, len(completion.ids) - 1)
        return True


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next((place for place, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))
