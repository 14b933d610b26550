"""Circular buffers in shared memory, which a producer warp group fills and consumer warp groups read.

Each side counts the items that have passed through. That `index` gives an item's stage and its barriers' phase.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.hopper.layouts import SHARED_VECTOR_LAYOUT, WARP_GROUP_THREADS, get_shared_layout


class Pipeline(NamedTuple):
    buffers: gl.shared_memory_descriptor  # [num_stages, rows, width]
    full_barriers: gl.shared_memory_descriptor
    empty_barriers: gl.shared_memory_descriptor


@gluon.jit
def allocate_barriers(count: gl.constexpr, num_arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(barriers.index(i), num_arrivals)
    return barriers


@gluon.jit
def _allocate_chunk(dtype: gl.constexpr, shape: gl.constexpr, num_readers: gl.constexpr) -> gl.tuple:
    # Each thread that copies reports its own bytes, but a warp group that reads arrives once.
    buffers = gl.allocate_shared_memory(dtype, shape, get_shared_layout(shape[2]))
    full_barriers = allocate_barriers(shape[0], WARP_GROUP_THREADS)
    return buffers, full_barriers, allocate_barriers(shape[0], num_readers)


@gluon.jit
def allocate_operand(
    dtype: gl.constexpr,
    num_stages: gl.constexpr,
    num_rows: gl.constexpr,
    split: gl.constexpr,
    num_readers: gl.constexpr,
) -> gl.tuple:
    """Return a pipeline for each chunk of `split`, or none if that is None."""
    chunks: gl.tuple = ()
    if split is not None:
        for i in gl.static_range(len(split.widths)):
            chunks += (_allocate_chunk(dtype, [num_stages, num_rows, gl.constexpr(split.widths[i])], num_readers),)
    return name_fields(chunks)


@gluon.jit
def allocate_qk_operand(
    dtype: gl.constexpr,
    num_stages: gl.constexpr,
    num_rows: gl.constexpr,
    num_readers: gl.constexpr,
    config: AttentionConfig,
) -> gl.tuple:
    """Return the pipelines of Q or K: those of `head_dim`, then those of `rope_dim`."""
    main = allocate_operand(dtype, num_stages, num_rows, config.head_dim, num_readers)
    return name_fields(main + allocate_operand(dtype, num_stages, num_rows, config.rope_dim, num_readers))


@gluon.jit
def name_fields(pipelines: gl.tuple) -> gl.tuple:
    """Return `pipelines` as named tuples. In Triton 3.6, concatenating tuples drops their elements' field names."""
    return [Pipeline(pipeline[0], pipeline[1], pipeline[2]) for pipeline in pipelines]


@gluon.jit
def allocate_vectors(
    dtype: gl.constexpr, num_stages: gl.constexpr, count: gl.constexpr, size: gl.constexpr, num_readers: gl.constexpr
) -> Pipeline:
    """Return a pipeline whose items are `count` vectors of `size` elements, which one warp group stores."""
    buffers = gl.allocate_shared_memory(dtype, [num_stages * count, size], SHARED_VECTOR_LAYOUT)
    return Pipeline(buffers, allocate_barriers(num_stages, 1), allocate_barriers(num_stages, num_readers))


@gluon.jit
def _get_stage_index(pipeline: Pipeline, index: gl.tensor) -> gl.tensor:
    if pipeline.full_barriers.shape[0] == 1:
        # Zero, but not a constant: the compiler would compute every wgmma descriptor once, and spill them.
        stage = gl.cast(index, gl.uint32) >> 31
    else:
        stage = gl.cast(index, gl.uint32) % pipeline.full_barriers.shape[0]
    return stage.to(gl.int32)


@gluon.jit
def _get_phase(pipeline: Pipeline, index: gl.tensor) -> gl.tensor:
    return (gl.cast(index, gl.uint32) // pipeline.full_barriers.shape[0]).to(gl.int32) & 1


@gluon.jit
def get_buffer(pipeline: Pipeline, index: gl.tensor, slot: gl.constexpr = 0) -> gl.shared_memory_descriptor:
    """Return the buffer of item `index`. `slot` selects one of an item's several buffers."""
    slots_per_stage: gl.constexpr = pipeline.buffers.shape[0] // pipeline.full_barriers.shape[0]
    return pipeline.buffers.index(_get_stage_index(pipeline, index) * slots_per_stage + slot)


@gluon.jit
def get_full_barrier(pipeline: Pipeline, index: gl.tensor) -> gl.shared_memory_descriptor:
    return pipeline.full_barriers.index(_get_stage_index(pipeline, index))


@gluon.jit
def producer_acquire(pipeline: Pipeline, index: gl.tensor) -> None:
    # A new barrier counts as having completed an odd phase, so the first use of each stage does not wait.
    mbarrier.wait(pipeline.empty_barriers.index(_get_stage_index(pipeline, index)), _get_phase(pipeline, index) ^ 1)


@gluon.jit
def producer_commit(pipeline: Pipeline, index: gl.tensor) -> None:
    mbarrier.arrive(get_full_barrier(pipeline, index))


@gluon.jit
def consumer_wait(pipeline: Pipeline, index: gl.tensor) -> None:
    mbarrier.wait(get_full_barrier(pipeline, index), _get_phase(pipeline, index))


@gluon.jit
def consumer_release(pipeline: Pipeline, index: gl.tensor) -> None:
    mbarrier.arrive(pipeline.empty_barriers.index(_get_stage_index(pipeline, index)))


@gluon.jit
def wait_operand(operand: gl.tuple, index: gl.tensor) -> None:
    for i in gl.static_range(len(operand)):
        consumer_wait(operand[i], index)


@gluon.jit
def release_operand(operand: gl.tuple, index: gl.tensor) -> None:
    for i in gl.static_range(len(operand)):
        consumer_release(operand[i], index)


@gluon.jit
def send_vectors(pipeline: Pipeline, index: gl.tensor, vectors: gl.tuple) -> None:
    producer_acquire(pipeline, index)
    for i in gl.static_range(len(vectors)):
        get_buffer(pipeline, index, i).store(vectors[i])
    producer_commit(pipeline, index)


@gluon.jit
def load_vectors(pipeline: Pipeline, index: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    vectors: gl.tuple = ()
    for i in gl.static_range(pipeline.buffers.shape[0] // pipeline.full_barriers.shape[0]):
        vectors += (get_buffer(pipeline, index, i).load(layout),)
    return vectors


@gluon.jit
def receive_vectors(pipeline: Pipeline, index: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    consumer_wait(pipeline, index)
    vectors = load_vectors(pipeline, index, layout)
    consumer_release(pipeline, index)
    return vectors
