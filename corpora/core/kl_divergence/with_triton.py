import torch
import triton
import triton.language as tl

BLOCK = 128


@triton.jit
def normaliser(row_ptr, n, inverse, BLOCK: tl.constexpr):
    # The top logit and the log of the total stay apart, since their sum would lose the latter's low bits.
    top = -float("inf")
    total = 0.0
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(row_ptr + columns, mask=columns < n, other=-float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(logits, axis=0))
        total *= tl.exp((top - new_top) * inverse)
        total += tl.sum(tl.exp((logits - new_top) * inverse), axis=0)
        top = new_top
    return top, tl.log(total)


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["student", "teacher", "temperature"])
def kl_divergence(student, teacher, temperature, loss, dstudent, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    base = row * n
    t = tl.load(temperature)
    inverse = 1.0 / t
    student_top, student_log_total = normaliser(student + base, n, inverse, BLOCK)
    teacher_top, teacher_log_total = normaliser(teacher + base, n, inverse, BLOCK)

    terms = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        log_q = (tl.load(student + base + columns, mask=mask) - student_top) * inverse - student_log_total
        log_p = (tl.load(teacher + base + columns, mask=mask) - teacher_top) * inverse - teacher_log_total
        p = tl.exp(log_p)
        terms += tl.where(mask, p * (log_p - log_q), 0.0)
        tl.store(dstudent + base + columns, t * (tl.exp(log_q) - p), mask=mask)
    tl.store(loss + row, t * t * tl.sum(terms, axis=0))


def kernel(student, teacher, temperature):
    student, teacher = student.contiguous(), teacher.contiguous()
    M, V = student.shape
    loss = torch.empty(M, dtype=torch.float32, device=student.device)
    dstudent = torch.empty((M, V), dtype=torch.float32, device=student.device)
    kl_divergence[(M,)](student, teacher, temperature, loss, dstudent, V, BLOCK=BLOCK, num_warps=2)
    return loss, dstudent
