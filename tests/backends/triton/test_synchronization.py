"""The synchronization checker finds each kind of error in a small hand-written pipeline, and none in a correct one."""

import pytest
from backends.triton.synchronization.checker import Checker, check_kernel
from backends.triton.synchronization.interpreter import UnsupportedKernelError
from backends.triton.synchronization.mutations import check_mutations
from backends.triton.synchronization.parser import Operation, parse_kernel
from backends.triton.synchronization.scalars import make_evaluator

STATEMENTS = {
    "acquire": "ttng.wait_barrier %empty, %inverse_parity, %true : !ttg.memdesc<1xi64>",
    "copy": "%token = ttg.async_copy_global_to_local %pointers, %buffer : tensor<64x64x!tt.ptr<f16>> -> <64x64xf16>",
    "copy_left": """%left = ttg.memdesc_subslice %buffer[0, 0] : !ttg.memdesc<64x64xf16> -> !ttg.memdesc<64x32xf16>
        %token = ttg.async_copy_global_to_local %pointers, %left : tensor<64x32x!tt.ptr<f16>> -> <64x32xf16>""",
    "copy_right": """%transposed = ttg.memdesc_trans %buffer {order = array<i32: 1, 0>} : !ttg.memdesc<64x64xf16>
        %right = ttg.memdesc_subslice %transposed[32, 0] : !ttg.memdesc<64x64xf16> -> !ttg.memdesc<32x64xf16>
        %token = ttg.async_copy_global_to_local %pointers, %right : tensor<32x64x!tt.ptr<f16>> -> <32x64xf16>""",
    "copy_commit": "ttng.async_copy_mbarrier_arrive %full {noIncrement} : !ttg.memdesc<1xi64>",
    "store": "ttg.local_store %zeros, %buffer : tensor<64x64xf16> -> !ttg.memdesc<64x64xf16>",
    "fence": "ttng.fence_async_shared {bCluster = false}",
    "commit": "ttng.arrive_barrier %full, 128, %true : !ttg.memdesc<1xi64>",
    "wait": "ttng.wait_barrier %full, %parity, %true : !ttg.memdesc<1xi64>",
    "wait_even": "ttng.wait_barrier %full, %c0 : !ttg.memdesc<1xi64>",
    "wait_disabled": "ttng.wait_barrier %full, %parity, %false : !ttg.memdesc<1xi64>",
    "load": "%tile = ttg.local_load %buffer : !ttg.memdesc<64x64xf16> -> tensor<64x64xf16>",
    "wgmma": "%acc = ttng.warp_group_dot %zeros, %buffer, %zeros, %true {isAsync = true} : tensor<64x64xf16>",
    "retire": "%acc = ttng.warp_group_dot_wait %acc {pendings = 0 : i32} : tensor<64x64xf32>",
    "retire_older": "%acc = ttng.warp_group_dot_wait %acc {pendings = 1 : i32} : tensor<64x64xf32>",
    "use": "tt.store %pointers, %acc : tensor<64x64x!tt.ptr<f32>>",
    "release": "ttng.arrive_barrier %empty, 1, %true : !ttg.memdesc<1xi64>",
    "release_twice": "ttng.arrive_barrier %empty, 2, %true : !ttg.memdesc<1xi64>",
    "tma": "ttng.async_tma_copy_global_to_local %pointers[%c0] %buffer, %full, %true : !ttg.memdesc<64x64xf16>",
}
PRODUCER, CONSUMER = "acquire copy copy_commit", "wait wgmma retire release use"
STORING_PRODUCER = "acquire store fence commit"


def make_loop(statements):
    """Return a loop that runs the named `statements` on each item of a pipeline with two stages."""
    body = "\n".join(STATEMENTS[name] for name in statements.split())
    return f"""
        %c0 = arith.constant 0 : i32
        %c1 = arith.constant 1 : i32
        %c2 = arith.constant 2 : i32
        %true = arith.constant true
        %false = arith.constant false
        %zeros = arith.constant dense<0.000000e+00> : tensor<64x64xf16>
        %pointers = ub.poison : tensor<64x64x!tt.ptr<f16>>
        %last:2 = scf.for %i = %c0 to %count step %c1 iter_args(%stage = %c0, %parity = %c0) -> (i32, i32)  : i32 {{
          %inverse_parity = arith.xori %parity, %c1 : i32 loc(callsite(#loc at #loc1))
          %buffer = ttg.memdesc_index %buffers[%stage] : !ttg.memdesc<2x64x64xf16> -> !ttg.memdesc<64x64xf16>
          %full = ttg.memdesc_index %full_barriers[%stage] : !ttg.memdesc<2x1xi64> -> !ttg.memdesc<1xi64>
          %empty = ttg.memdesc_index %empty_barriers[%stage] : !ttg.memdesc<2x1xi64> -> !ttg.memdesc<1xi64>
          {body}
          %wraps = arith.cmpi eq, %stage, %c1 : i32
          %next:2 = scf.if %wraps -> (i32, i32) {{
            scf.yield %c0, %inverse_parity : i32, i32
          }} else {{
            scf.yield %c1, %parity : i32, i32
          }}
          scf.yield %next#0, %next#1 : i32, i32
        }} {{llvm.loop_annotation = #loop_annotation}}"""


def make_kernel(producer=PRODUCER, consumer=CONSUMER, consumer_count=1):
    """Return the TTGIR of a kernel whose parameter points to each program's number of items."""
    parameters = "%buffers, %full_barriers, %empty_barriers, %count"
    consumers = "\n".join(
        f"partition{index}({parameters}) num_warps(4) {{{make_loop(consumer)}\n ttg.warp_return\n}}"
        for index in range(consumer_count)
    )
    return f"""
    #loc = loc("kernel.py":1:0)
    module attributes {{"ttg.num-warps" = 4 : i32}} {{
      tt.func public @kernel(%counts: !tt.ptr<i32> {{tt.divisibility = 16 : i32}} loc("counts"(#loc))) {{
        %program_id = tt.get_program_id x : i32
        %pointer = tt.addptr %counts, %program_id : !tt.ptr<i32>, i32
        %count = tt.load %pointer : !tt.ptr<i32>
        %buffers = ttg.local_alloc : () -> !ttg.memdesc<2x64x64xf16>
        %full_barriers = ttg.local_alloc : () -> !ttg.memdesc<2x1xi64>
        %empty_barriers = ttg.local_alloc : () -> !ttg.memdesc<2x1xi64>
        %start = arith.constant 0 : i32
        %step = arith.constant 1 : i32
        %stop = arith.constant 2 : i32
        %end = scf.while (%index = %start) : (i32) -> i32 {{
          %continues = arith.cmpi slt, %index, %stop : i32
          scf.condition(%continues) %index : i32
        }} do {{
        ^bb0(%stage: i32):
          %full = ttg.memdesc_index %full_barriers[%stage] : !ttg.memdesc<2x1xi64> -> !ttg.memdesc<1xi64>
          ttng.init_barrier %full, 128 : !ttg.memdesc<1xi64>
          %empty = ttg.memdesc_index %empty_barriers[%stage] : !ttg.memdesc<2x1xi64> -> !ttg.memdesc<1xi64>
          ttng.init_barrier %empty, {consumer_count} : !ttg.memdesc<1xi64>
          %next = arith.addi %stage, %step : i32
          scf.yield %next : i32
        }}
        ttg.warp_specialize({parameters})
        default {{{make_loop(producer)}
          ttg.warp_yield
        }}
        {consumers} : () -> ()
        tt.return
      }} loc(#loc)
    }} loc(#loc)"""


def find_error_kinds(ttgir, item_count=5):
    return {error.partition(":")[0] for error in check_kernel(ttgir, [[item_count]], 1)}


@pytest.mark.parametrize("consumer_count", [1, 2])
@pytest.mark.parametrize(
    "producer,consumer",
    [
        (PRODUCER, CONSUMER),
        (PRODUCER, "wait wgmma wgmma retire release use"),
        ("acquire copy_left acquire copy_right copy_commit", CONSUMER),
        (STORING_PRODUCER, CONSUMER),
        ("acquire store commit", "wait fence wgmma retire release"),
        ("acquire store commit", "wait load release"),
    ],
)
def test_correct_pipeline_has_no_errors(producer, consumer, consumer_count):
    assert check_kernel(make_kernel(producer, consumer, consumer_count), [[0, 1, 2, 3, 7]], 5) == []


@pytest.mark.parametrize(
    "producer,consumer,expected",
    [
        (PRODUCER, "wait wgmma release retire use", "write-after-read race"),
        (PRODUCER, "wait wgmma retire_older release retire use", "write-after-read race"),
        (PRODUCER, "wait release load", "write-after-read race"),
        (PRODUCER, "wgmma wait retire release", "read-after-write race"),
        (PRODUCER, "wait_disabled wgmma retire release", "read-after-write race"),
        ("acquire copy commit", CONSUMER, "read-after-write race"),
        ("acquire store fence copy_commit", CONSUMER, "read-after-write race"),
        ("acquire copy copy_left copy_commit", CONSUMER, "write-after-write race"),
        ("acquire copy_left copy_commit", CONSUMER, "uninitialized read"),
        ("acquire store commit", CONSUMER, "missing proxy fence"),
        ("acquire fence store commit", CONSUMER, "missing proxy fence"),
        ("acquire store commit", "fence wait wgmma retire release", "missing proxy fence"),
        (PRODUCER, "wait wgmma use retire release", "accumulator in flight"),
        (PRODUCER, "wait wgmma retire_older use retire release", "accumulator in flight"),
        (PRODUCER, "wait_even release", "phase race"),
        ("commit", "wait", "phase race"),
        (PRODUCER, "wait load release wait", "phase race"),
        ("copy_commit", "", "arrival race"),
        (PRODUCER, "wait load release_twice", "arrival overflow"),
        (PRODUCER, "wait load", "deadlock"),
        ("acquire copy", CONSUMER, "deadlock"),
    ],
)
def test_error_is_reported(producer, consumer, expected):
    assert expected in find_error_kinds(make_kernel(producer, consumer))


@pytest.mark.parametrize("producer,consumer", [(PRODUCER, "wait wgmma"), (PRODUCER, "")])
def test_work_in_flight_at_exit_is_reported(producer, consumer):
    assert find_error_kinds(make_kernel(producer, consumer), item_count=1) == {"in flight at exit"}


def test_barrier_that_omits_a_consumer_is_reported():
    ttgir = make_kernel(consumer_count=2).replace("init_barrier %empty, 2", "init_barrier %empty, 1")
    assert "arrival race" in find_error_kinds(ttgir)


def test_uninitialized_barrier_is_reported():
    ttgir = make_kernel().replace("ttng.init_barrier %full, 128 : !ttg.memdesc<1xi64>", "")
    assert "uninitialized barrier" in find_error_kinds(ttgir)


def test_every_program_is_checked():
    ttgir = make_kernel(consumer="wait wgmma release retire")
    assert not check_kernel(ttgir, [[2, 3]], 1)
    assert check_kernel(ttgir, [[2, 3]], 2)


def test_unmodeled_operation_is_rejected():
    with pytest.raises(UnsupportedKernelError, match=r"async_tma_copy_global_to_local .* is not modeled"):
        find_error_kinds(make_kernel("acquire tma"))


def test_synchronization_under_an_opaque_condition_is_rejected():
    with pytest.raises(UnsupportedKernelError, match="opaque"):
        check_kernel(make_kernel(), [0], 1)


def test_parser_separates_operands_from_region_arguments():
    kernel = parse_kernel(make_kernel())
    default, partition = kernel.operations[-2].regions
    loop = default.operations[-2]
    assert (kernel.arguments, kernel.num_warps, partition.num_warps) == (["%counts"], 4, 4)
    assert loop.results == ["%last#0", "%last#1"]
    assert loop.operands == ["%c0", "%count", "%c1", "%c0", "%c0"]
    assert loop.regions[0].arguments == ["%i", "%stage", "%parity"]


@pytest.mark.parametrize(
    "name,text,operands,expected",
    [
        ("arith.divsi", " %a, %b : i32", (-7, 2), -3),
        ("arith.remsi", " %a, %b : i32", (-7, 2), -1),
        ("arith.shrui", " %a, %b : i32", (-1, 31), 1),
        ("arith.addi", " %a, %b : i32", (2**31 - 1, 1), -(2**31)),
        ("arith.trunci", " %a : i64 to i32", (2**61 + 5,), 5),
        ("arith.extui", " %a : i1 to i32", (1,), 1),
        ("arith.extsi", " %a : i1 to i32", (1,), -1),
        ("arith.xori", " %a, %b : i1", (0, 1), 1),
        ("arith.cmpi", " slt, %a, %b : i32", (-1, 0), 1),
        ("arith.cmpi", " ult, %a, %b : i32", (-1, 0), 0),
    ],
)
def test_integer_operation_follows_mlir(name, text, operands, expected):
    assert make_evaluator(Operation(name, [], [], text, 1))(*operands) == expected


@pytest.mark.parametrize("producer,removal_count", [(PRODUCER, 5), (STORING_PRODUCER, 6)])
def test_every_mutation_is_detected(producer, removal_count):
    report = check_mutations(make_kernel(producer), [([[5]], 1)])
    expected = {"remove_operation": removal_count, "sink_wait": 2, "hoist_arrival": 2, "weaken_wgmma_wait": 1}
    assert report.detected == expected
    assert not report.exempt and not report.undetected


def test_repeated_wait_is_exempt():
    report = check_mutations(make_kernel("acquire copy_left acquire copy_right copy_commit"), [([[5]], 1)])
    assert report.exempt == {"redundant wait": 2} and not report.undetected


def test_mutations_expose_a_checker_that_ignores_reads(monkeypatch):
    monkeypatch.setattr(Checker, "_read", lambda self, read, clock: ())
    undetected = check_mutations(make_kernel(), [([[5]], 1)]).undetected
    assert any(message.startswith("hoist_arrival: `ttng.arrive_barrier %empty") for message in undetected)


def test_operation_that_no_launch_executes_is_reported():
    undetected = check_mutations(make_kernel(), [([[0]], 1)]).undetected
    assert undetected and all(message.endswith("is never executed") for message in undetected)


def test_mutations_reject_an_incorrect_kernel():
    with pytest.raises(ValueError, match="before any mutation: write-after-read race"):
        check_mutations(make_kernel(consumer="wait wgmma release retire"), [([[5]], 1)])
