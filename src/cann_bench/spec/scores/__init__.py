"""Score modifications and masks, as expressions that each back end lowers.

A built-in score modification is a function here and an entry of `_BUILT_IN`. A user's `score_mod` and `mask_mod` pass
through `recording` and `runtime.tracing`. `builder` composes the two.
"""

from collections.abc import Callable, Collection
from functools import cache

from cann_bench.spec.scores import expressions as ir
from cann_bench.spec.scores.builder import ScoreFunctions
from cann_bench.spec.scores.expressions import ARITHMETIC, RELATIVE_POSITION, SCORE, Expression, lower_expression

__all__ = ["ARITHMETIC", "RELATIVE_POSITION", "SCORE", "Expression", "lower_expression"]  # re-exported

BuiltInScoreMod = Callable[[Expression], tuple[Expression, Expression | float]]
"""Maps a score to the new score and its derivative. Autograd would cost a first call the import of `make_fx`."""


def apply_softcap(score: Expression) -> tuple[Expression, Expression]:
    cap = ir.make_aux_scalar("softcap")
    ratio = ir.tanh(score / cap)
    return ratio * cap, 1 - ratio * ratio


def apply_alibi(score: Expression) -> tuple[Expression, float]:
    return score - ir.load_per_head("alibi_slopes") * abs(RELATIVE_POSITION), 1.0


# By option, in order of application. The gradient of `alibi_slopes` in `builder` assumes that ALiBi is last.
_BUILT_IN: dict[str, BuiltInScoreMod] = {"softcap": apply_softcap, "alibi_slopes": apply_alibi}
BUILT_IN_OPTIONS = tuple(_BUILT_IN)


def compose_built_in_score_mod(options: Collection[str]) -> ScoreFunctions:
    """Return the composition of the built-in score modifications that `options` names."""
    return _compose_score_mods(*(score_mod for name, score_mod in _BUILT_IN.items() if name in options))


@cache
def _compose_score_mods(*score_mods: BuiltInScoreMod) -> ScoreFunctions:
    functions = ScoreFunctions(SCORE, None)
    for score_mod in score_mods:
        functions = functions.chain_score_mod(*score_mod(functions.score))
    return functions
