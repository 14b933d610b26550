"""Generates the source of random score and mask functions, and new values for their variables at each call.

The functions are well conditioned. Integers may wrap, but reach the score only through a remainder or a comparison.
Comparisons and 16-bit arithmetic use only correctly rounded operations. Every term added to the score is near 1.
"""

from functools import partial

import torch

F16, BF16, F32, F64 = FLOAT_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
INTEGER_DTYPES = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
MAX_BATCH, MAX_HEADS, MAX_POSITION = 3, 8, 512
DAY_IN_MILLISECONDS = 86_400_000

# Each index expression maps to a table shape for which it is in bounds.
KEY_INDICES = {"kv": [MAX_POSITION], "h, kv": [MAX_HEADS, MAX_POSITION], "kv - q": [MAX_POSITION]}
INDICES = KEY_INDICES | {"q": [MAX_POSITION], "b, q": [MAX_BATCH, MAX_POSITION], "h": [MAX_HEADS]}


def draw_floats(dtype, shape, magnitude=1.0):
    return ((torch.rand(shape, dtype=F64) * 2 - 1) * magnitude).to(dtype)


def draw_integers(dtype, shape):
    """Return integers from the whole range of `dtype`, of which a tenth are its limits or 0."""
    limits = torch.iinfo(dtype)
    extremes = torch.tensor([limits.min, 0, limits.max], dtype=dtype)[torch.randint(3, shape)]
    return torch.randint(limits.min, limits.max, shape, dtype=dtype).where(torch.rand(shape) < 0.9, extremes)


def draw_timestamps(dtype, start, span):
    return (start + span * torch.rand(MAX_POSITION, dtype=F64).sort().values).to(dtype)


class RandomFunctions:
    """An instance has a `score_mod`, a `mask_mod` or both, drawn from the `random.Random` instance `rng`."""

    def __init__(self, rng):
        self.rng, self.factories, self.learned_names = rng, {}, []
        self.sources = {}
        roles = rng.choice([["score_mod"], ["mask_mod"], *[["score_mod", "mask_mod"]] * 3])
        if "score_mod" in roles:
            self.sources["score_mod"] = f"lambda score, b, h, q, kv: {self.generate_score()}"
        if "mask_mod" in roles:
            self.sources["mask_mod"] = f"lambda b, h, q, kv: {self.generate_bool(3)}"

    def draw_variables(self):
        """Return new values for the tensors and numbers that the functions read."""
        return {name: factory() for name, factory in self.factories.items()}

    def bind(self, variables):
        """Return the functions by role, reading `variables`."""
        return {role: eval(source, {"torch": torch, **variables}) for role, source in self.sources.items()}

    def add_variable(self, prefix, factory, is_learned=False):
        name = f"{prefix}_{len(self.factories)}"
        self.factories[name] = factory
        self.learned_names += [name] * is_learned
        return name

    def add_table(self, draw, dtype, indices=INDICES, is_learned=False):
        """Return the source of one element of a new table, whose values are `draw(dtype, shape)`."""
        index, shape = self.rng.choice(list(indices.items()))
        name = self.add_variable(str(dtype).removeprefix("torch."), partial(draw, dtype, shape), is_learned)
        return f"{name}[{index}]"

    def add_timestamps(self):
        """Return the name of a new table of timestamps that float32 cannot distinguish, and their span."""
        dtype, start, span = self.rng.choice(
            [(F64, 1.7e9, 60.0), (torch.int64, 1.7e12, 10 * DAY_IN_MILLISECONDS), (torch.int32, 1.7e9, 3000)]
        )
        return self.add_variable("times", partial(draw_timestamps, dtype, start, span)), span

    def add_integer(self, low, high):
        return self.add_variable("n", lambda: int(torch.randint(low, high, ())))

    def call_random_generator(self, *generators):
        return self.rng.choice(generators)()

    def generate_integer(self, depth):
        rng, operand = self.rng, partial(self.generate_integer, depth - 1)
        if depth <= 0:
            if rng.random() < 0.35:
                return rng.choice(["q", "kv", "(q - kv)", "(kv + h)", "(q + b)"])
            return self.add_table(draw_integers, rng.choice(INTEGER_DTYPES))
        return self.call_random_generator(
            lambda: f"({operand()} {rng.choice('+-*')} {operand()})",
            lambda: f"({operand()} {rng.choice('&|^')} {operand()})",
            lambda: f"({operand()} {rng.choice(['//', '%', '*', '+', '-'])} {self.add_integer(1, 100)})",
            lambda: f"({operand()} {rng.choice(['<<', '>>'])} {rng.randrange(1, 7)})",
            lambda: f"({rng.choice('~-')}{operand()})",
            lambda: f"{operand()}.{rng.choice(['abs()', 'sign()', 'clamp(3, 90)', 'fmod(11)'])}",
            lambda: f"{operand()}.to({rng.choice(INTEGER_DTYPES)})",
            lambda: f"(({operand()}.int() * 1103515245 + 12345) >> 9)",
            lambda: f"(({operand()}.long() * 6364136223846793005) >> 33)",
            lambda: f"torch.{rng.choice(['minimum', 'maximum'])}({operand()}, {operand()})",
            lambda: f"torch.where({self.generate_bool(depth - 1)}, {operand()}, {operand()})",
            lambda: self.add_table(draw_integers, rng.choice(INTEGER_DTYPES), {f"({operand()} % 13).long()": [13]}),
        )

    def generate_bool(self, depth):
        rng, operand = self.rng, partial(self.generate_bool, depth - 1)
        comparison = rng.choice(["<", "<=", ">", ">=", "!="])

        def compare_times():
            times, span = self.add_timestamps()
            return rng.choice([f"({times}[kv] <= {times}[q])", f"({times}[q] - {times}[kv] < {span / 8})"])

        def compare_coordinates():
            dtype = rng.choice(INTEGER_DTYPES)
            grid = self.add_variable("grid", lambda: torch.randint(6, (MAX_POSITION, 2), dtype=dtype))
            return f"(({grid}[q] - {grid}[kv]).abs() <= 3).{rng.choice(['all', 'any'])}()"

        if depth <= 0:
            return self.call_random_generator(
                lambda: f"(kv {comparison} q + {self.add_integer(-3, 30)})",
                lambda: f"((q - kv).abs() < {self.add_integer(1, 150)})",
                lambda: self.add_table(lambda dtype, shape: torch.rand(shape) < 0.8, torch.bool),
                lambda: f"(~{self.add_table(draw_integers, torch.uint8)}).bool()",
                compare_times,
                compare_coordinates,
            )
        return self.call_random_generator(
            lambda: f"({operand()} {rng.choice('&|^')} {operand()})",
            lambda: f"({operand()} | ~{self.generate_bool(0)})",
            lambda: f"({self.generate_integer(depth - 1)} {comparison} {self.generate_integer(depth - 1)})",
            lambda: f"({self.generate_integer(depth)} % 3 != 0)",
            lambda: f"({self.generate_rounded_float(depth - 1)} {comparison} {self.generate_rounded_float(0)})",
            partial(self.generate_bool, 0),
        )

    def generate_rounded_float(self, depth):
        """Return a float near 1, of any dtype, whose every bit IEEE 754 defines."""
        rng, operand = self.rng, partial(self.generate_rounded_float, depth - 1)
        if depth <= 0:
            return self.add_table(draw_floats, rng.choice(FLOAT_DTYPES))
        return self.call_random_generator(
            lambda: f"({operand()} {rng.choice('+-*')} {operand()})",
            lambda: f"({operand()} {rng.choice('*/')} {rng.choice([0.5, -2.0])})",
            lambda: f"{operand()}.to({rng.choice([F32, F64])})",
            lambda: f"{operand()}.float().to({rng.choice([F16, BF16])})",
            lambda: f"({operand()} * 2).{rng.choice(['floor', 'round', 'trunc', 'abs'])}()",
            lambda: f"torch.maximum({operand()}, {operand()})",
        )

    def generate_bias(self, depth):
        """Return a float32 or float64 near 1, which does not depend on the score."""
        rng, operand = self.rng, partial(self.generate_bias, depth - 1)

        def subtract_times():
            times, span = self.add_timestamps()
            return f"(({times}[q].double() - {times}[kv]) / {span})"

        def rescale():
            magnitude = 10.0 ** rng.randint(-30, 30)
            element = self.add_table(partial(draw_floats, magnitude=magnitude), rng.choice([BF16, F32, F64]))
            return f"({element}.{rng.choice(['float', 'double'])}() / {magnitude})"

        if depth <= 0:
            return self.call_random_generator(
                lambda: f"(({self.generate_integer(2)} % 7) / 4)",
                lambda: f"{self.generate_rounded_float(2)}.float()",
                lambda: "((q - kv).abs().log1p() / 4)",
                subtract_times,
                rescale,
            )
        return self.call_random_generator(
            lambda: f"{operand()}.{rng.choice(['tanh', 'sin', 'cos', 'sigmoid', 'erf', 'relu'])}()",
            lambda: f"(({operand()} {rng.choice('+-*')} {operand()}) / 2)",
            lambda: f"({operand()} * {self.add_variable('x', lambda: float(torch.rand(())))})",
            lambda: f"torch.where({self.generate_bool(1)}, {operand()}, {operand()})",
            partial(self.generate_bias, 0),
        )

    def generate_score(self):
        """Return the new score. A learned tensor varies with the key, so that its gradient does not cancel."""
        rng, score = self.rng, "score"

        def add_learned_table():
            return self.add_table(draw_floats, rng.choice(FLOAT_DTYPES), KEY_INDICES, is_learned=True)

        def decay_with_time():
            times, span = self.add_timestamps()
            draw = partial(draw_floats, magnitude=2 / span)
            rate = self.add_table(draw, rng.choice([F32, F64]), {"(kv + h) % 16": [16]}, is_learned=True)
            return f"({score} - {rate} * ({times}[q] - {times}[kv]).abs())"

        def subtract_distance():
            factory = partial(draw_floats, rng.choice([F32, F64]), [MAX_POSITION, 3], 0.5)
            points = self.add_variable("points", factory, is_learned=True)
            return f"({score} - ({points}[q] - {points}[kv]).{rng.choice(['square().sum(-1)', 'norm()'])})"

        def divide_by_temperature():
            dtype = rng.choice(FLOAT_DTYPES)
            return f"({score} / {self.add_variable('temperature', lambda: draw_floats(dtype, [], 0.5) + 1.5)})"

        generators = (
            lambda: f"({score} + {self.generate_bias(2)})",
            lambda: f"({score} * (1 + {self.generate_bias(1)}.tanh() / 4))",
            lambda: f"torch.where({self.generate_bool(1)}, {score}, score / 2 - {self.generate_bias(0)})",
            lambda: f"(5 * torch.tanh({score} / 5))",
            lambda: f"({score} + torch.nn.functional.{rng.choice(['softplus', 'silu', 'gelu'])}(score) / 4)",
            lambda: f"({score} + {add_learned_table()})",
            lambda: f"({score} * {add_learned_table()}.float().sigmoid())",
            decay_with_time,
            subtract_distance,
            divide_by_temperature,
        )
        for _ in range(rng.randint(1, 3)):
            score = self.call_random_generator(*generators)
        return f"torch.where({self.generate_bool(1)}, {score}, -torch.inf)" if rng.random() < 0.15 else score
