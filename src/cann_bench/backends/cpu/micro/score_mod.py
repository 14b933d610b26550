"""Applies `score_mod` and its derivative to a tile."""

import math
from functools import partial

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import microkernel, specialized
from cann_bench.backends.cpu.compiler.staging import Value, Variable
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.micro.evaluation import Evaluator, ScoreVariant, find_requirements, get_conditions
from cann_bench.backends.cpu.micro.softmax import iter_row_vectors
from cann_bench.spec.scores import SCORE


@specialized
def apply_score_mod(variant: ScoreVariant, backward: bool, /, job: Job, worker: Worker) -> None:
    """Apply `score_mod` and then `biases` to the scores. If `backward`, save what the derivatives need."""
    functions, evaluator = variant.functions, Evaluator(variant, job, worker)
    tile, grad_scratch = worker.tile, worker.grad_scratch
    scores, biases = worker.scratch.scores, worker.scratch.biases
    factor, needs_mask = job.scoring.score_factor, tile.needs_mask
    score_mod_grad, required = functions.score_mod_grad if backward else None, find_requirements(functions.score)
    saves_qk = any("score" in x.depends_on for term in functions.captured_grads for x in (term.offset, term.derivative))
    roots = [functions.score, *([score_mod_grad] if score_mod_grad else []), *get_conditions(required)]
    evaluator.tabulate_keys(tile.key_begin, tile.key_end, roots)

    def is_unmasked(key: Value, lane: Value) -> Value:
        is_in_window = evaluator.is_in_window(tile.row_begin + lane, key)
        return is_in_window & ((biases.get_ptr(key, lane).load() != -math.inf) | ~needs_mask)

    for lane, key_end in iter_row_vectors(worker):
        row_cache = evaluator.evaluate_row_nodes(tile.row_begin + lane, roots)
        for key, cache in evaluator.iter_keys(tile.key_begin, key_end, row_cache):
            cache[SCORE] = scores.get_ptr(key, lane).load() * factor
            score = Variable(evaluator.evaluate_node(functions.score, cache))
            if score_mod_grad is not None:
                grad_scratch.score_mod_grad.get_ptr(key, lane).store(evaluator.evaluate_node(score_mod_grad, cache))
            if saves_qk:
                grad_scratch.qk.get_ptr(key, lane).store(cache[SCORE])
            evaluator.check_requirements(required, cache, partial(is_unmasked, key, lane))
            with st.if_then(needs_mask):
                bias = biases.get_ptr(key, lane).load()
                score.value = st.where(bias == -math.inf, bias, score.value + bias)  # a masked NaN becomes -inf
            scores.get_ptr(key, lane).store(score.value)


@microkernel
def apply_score_mod_grad(worker: Worker) -> None:
    """Multiply `ds` by the derivative of `score_mod`, which makes it the gradient of the unmodified scores."""
    ds, score_mod_grad = worker.grad_scratch.ds, worker.grad_scratch.score_mod_grad
    for lane, key_end in iter_row_vectors(worker):
        for key in st.for_range(worker.tile.key_begin, key_end):
            grad = ds.get_ptr(key, lane).load()
            # The derivative may be NaN at a masked pair.
            ds.get_ptr(key, lane).store(st.where(grad != 0.0, grad * score_mod_grad.get_ptr(key, lane).load(), 0.0))
