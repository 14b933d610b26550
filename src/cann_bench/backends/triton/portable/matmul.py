"""Matrix products over chunked tiles. float32 is multiplied in full, never as TF32.

An accumulator of 64 rows by 512 columns needs the registers of two warp groups. On Hopper, Triton splits the rows
between them in any matmul whose result reaches another matmul, and with 64 rows both then compute all of it. So with
`split_warpgroups_n` no matmul feeds another directly, and each warp group takes half of the columns.
"""

import triton
import triton.language as tl

from cann_bench.backends.triton.portable.configs import LoopConfig, PortableForwardConfig
from cann_bench.backends.triton.sizes import TiledSizes


@triton.jit
def make_opaque_true(positive: tl.tensor) -> tl.tensor:
    """Return True in a form that the compiler cannot constant-fold. `positive` is any run-time integer above 0."""
    return positive > 0


@triton.jit
def matmul_nt(a: tl.tuple, b: tl.tuple, config: LoopConfig) -> tl.tensor:
    """Return `a @ b.T`."""
    acc = tl.full([a[0].shape[0], b[0].shape[0]], 0.0, tl.float32)
    for i in tl.static_range(len(a)):
        if config.split_warpgroups_n:
            # Triton would fold a plain sum into the dot, and its pipeliner crashes if only branches use a dot.
            acc = tl.fma(tl.dot(a[i], tl.trans(b[i]), input_precision="ieee"), 1.0, acc)
        else:
            acc = tl.dot(a[i], tl.trans(b[i]), acc, input_precision="ieee")
    return acc


@triton.jit
def accumulate_matmul(acc: tl.tuple, a: tl.tensor, b: tl.tuple) -> tl.tuple:
    """Return `acc + a @ b`, with `a` rounded to the dtype of `b`."""
    rounded = a.to(b[0].dtype)
    updated: tl.tuple = ()
    for i in tl.static_range(len(acc)):
        updated += (tl.dot(rounded, b[i], acc[i], input_precision="ieee"),)
    return updated


@triton.jit
def accumulate_pv(
    acc_o: tl.tuple, p: tl.tensor, v: tl.tuple, sizes: TiledSizes, config: PortableForwardConfig
) -> tl.tuple:
    """Return `acc_o + p @ v`, with `p` split into `num_p_terms` 16-bit terms: `p` rounded, then its residuals."""
    for _ in tl.static_range(config.num_p_terms - 1):
        if make_opaque_true(sizes.num_splits) if config.split_warpgroups_n else True:
            acc_o = accumulate_matmul(acc_o, p, v)
        p -= p.to(v[0].dtype).to(tl.float32)
    return accumulate_matmul(acc_o, p, v)


@triton.jit
def expose_matmul_chain(masked: tl.tensor, scores: tl.tensor, needs_mask: tl.tensor, config: LoopConfig) -> tl.tensor:
    """Return `masked`, in a form that shows the compiler that one matmul feeds the next across the mask's branch.

    Triton selects the layouts of chained dots from that. A later pass folds the `where` into the branch.
    """
    return masked if config.split_warpgroups_n else tl.where(needs_mask, masked, scores)
