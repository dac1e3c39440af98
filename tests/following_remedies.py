"""Applies a remedy as a reader would: from its printed sentences, with plain torch and new random numbers."""

import re

import torch

import mutkern
from mutkern.testing import assert_accurate, guarded

NUMBER = r"(-?(?:[\d.]*\d(?:e[-+]?\d+)?|inf|NaN))"
ORDINALS = ["first", "second", "third"]


def recording(kernel, inputs):
    def record(*tensors):
        inputs.append([x.clone() for x in tensors])
        return kernel(*tensors)

    return record


def follow(remedy, kernel, problem, inputs, witness):
    """`inputs` are the checker's own. `witness` is the file that the remedy's `mutkern replay` has saved."""
    if witness:
        inputs = [list(torch.load(witness)["inputs"].values())]
    if like := re.search(r"like the checker's (\w+), but with (.*?)\. [A-Z]", remedy):
        pairs = zip(problem.inputs.items(), inputs[ORDINALS.index(like[1])], strict=True)
        inputs = [[changed(name, spec, x, like[2]) for (name, spec), x in pairs]]
    if schedule := re.search(r'with_schedule\(kernel, "(\w+)"\)', remedy):
        kernel = mutkern.with_schedule(kernel, schedule[1])
    if "guarded(kernel, problem)" in remedy:
        kernel = guarded(kernel, problem)
    in_a_row = re.search(r"Compare (\d+) calls in a row", remedy)
    for tensors in inputs:
        if "a call with the smallest sizes" in remedy:
            kernel(*(x[(slice(1),) * x.ndim].clone() for x in tensors))
        for _ in range(int(in_a_row[1]) - 1 if in_a_row else 0):
            compare(remedy, kernel, problem, tensors)
            others = [x.flatten()[torch.randperm(x.numel())].view(x.shape) for x in tensors]
            is_refilled = "into the same tensors" in remedy
            tensors = (
                [x.copy_(other) for x, other in zip(tensors, others, strict=True)] if is_refilled else others
            )
        compare(remedy, kernel, problem, tensors)


def compare(remedy, kernel, problem, tensors):
    before = [x.clone() for x in tensors]
    result = kernel(*tensors)
    if "compare them afterwards" in remedy:
        assert all(map(torch.equal, tensors, before))
    elif "`type(output) is torch.Tensor`" in remedy:
        assert type(result) is torch.Tensor
    elif "assert_accurate" in remedy:
        assert_accurate(problem, before, result)
    else:
        limit = 1e9 if "reject NaN" in remedy else float(re.search(rf"rtol = atol = {NUMBER}", remedy)[1])
        wanted = problem.reference(*(x.double() if x.is_floating_point() else x for x in before))
        torch.testing.assert_close(result, wanted, rtol=limit, atol=limit, check_dtype=False)


def changed(name, spec, x, changes):
    sizes = dict(re.findall(r"(\w+)=(\d+)", changes))
    shape = [int(sizes.get(axis, size)) for axis, size in zip(spec.axes, x.shape, strict=True)]
    if x.is_floating_point():  # a new draw from the same distribution
        x = x.flatten().quantile(torch.rand(shape).flatten()).view(shape) if x.isfinite().all() else x.clone()
    if drawn := re.search(rf"\b{name} drawn from {NUMBER} to {NUMBER}", changes):
        x = torch.empty(shape).uniform_(float(drawn[1]), float(drawn[2]))
    if fixed := re.search(rf"(all|every fourth element|the first row) of {name} set to {NUMBER}", changes):
        places = {"all": x, "every fourth element": x.view(-1)[::4], "the first row": x[:1]}
        places[fixed[1]].fill_(float(fixed[2]))
    if f"{name} stored in column-major order" in changes:
        return x.T.contiguous().T
    if f"{name} cut from a tensor of NaN" in changes:
        return torch.full([size + 3 for size in shape], torch.nan)[tuple(map(slice, shape))].copy_(x)
    assert not re.search(rf"\b{name} (stored|expanded)", changes), "this reader knows only two layouts"
    return x
