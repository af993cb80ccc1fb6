"""An H100's `torch._scaled_mm` on the CPU or the meta device, refusing what a card would."""

import torch

from endstop.worker.cuda.matmul import fp8


def act_as_hopper(patch):
    """Return a list that gets the weights of each product."""
    calls, real = [], torch._scaled_mm

    def scaled_mm(a, b, scale_a, scale_b, *, out_dtype, out):
        calls.append(b)
        (rows, inputs), outputs = a.shape, b.shape[1]
        assert (a.stride(), b.stride(), out.stride()) == ((inputs, 1), (1, inputs), (outputs, 1))
        assert (out.shape, out.dtype, out_dtype) == ((rows, outputs), *[torch.bfloat16] * 2)
        if in_blocks := scale_a.shape[1] > 1:
            assert rows % 4 == inputs % 512 == 0
            assert (scale_a.stride(), scale_b.stride()) == ((1, rows), (1, inputs // 128))
        else:
            assert scale_a.stride(1) == scale_b.stride(1) == 1
        # On the meta device, torch checks the types and the shapes.
        real(*(each.to("meta") for each in (a, b, scale_a, scale_b)), out_dtype=out_dtype)
        if a.is_meta:
            return out
        if not in_blocks:
            return real(a, b, scale_a, scale_b, out_dtype=out_dtype, out=out)
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return out.copy_((a.float() * scale_a.repeat_interleave(128, 1)) @ (b.float() * scale_b))

    patch.setattr(fp8, "capability", lambda _: (9, 0))
    patch.setattr(torch, "_scaled_mm", scaled_mm)
    return calls
