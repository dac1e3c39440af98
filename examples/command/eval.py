"""A harness for KernelBench files that knows nothing of mutkern: python eval.py PROBLEM SOLUTION"""

import runpy
import sys

import torch

problem, solution = map(runpy.run_path, sys.argv[1:])
models = []
for kind in (problem["Model"], solution["ModelNew"]):
    torch.manual_seed(0)
    models.append(kind(*problem["get_init_inputs"]()).cuda())
inputs = [x.cuda() for x in problem["get_inputs"]()]
with torch.no_grad():
    is_close = torch.allclose(*(model(*inputs) for model in models), rtol=1e-2, atol=1e-2)
print("check:", "pass" if is_close else "fail")
sys.exit(not is_close)
