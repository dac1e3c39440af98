import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor


def reference(state, slots, x):
    state, live = state.clone(), slots >= 0
    state[slots[live].long()] = 0.5 * state[slots[live].long()] + x[live]
    return state


problem = Problem(
    name="pad_slot_state",
    dims={"B": Dim(1, 8), "S": Dim(8, 16), "D": Dim(1, 32)},
    inputs={
        "state": Tensor("S D", Range(-10, 10), contiguous=True),
        "slots": Tensor(
            "B", Integers(0, "S-1", padding=-1, distinct=True), dtype=torch.int32, contiguous=True
        ),
        "x": Tensor("B D", Range(-10, 10), contiguous=True),
    },
    outputs={"new_state": Tensor("S D", updates="state")},
    reference=reference,
    implementations=[Implementation("step.py")],
    max_work=2**11,
)
