"""Random programs, beside a model of which read must raise which fault."""

import gc
import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import lazy
from tests.support.backends import is_slow

SIZE, THREADS, STEPS, FIRST_BAD = 4, 3, 120, 1000
IDS = np.arange(SIZE, dtype=np.int32)
STREAMS = [mx.new_thread_local_stream(mx.cpu) for _ in range(2)]
compiled_take = mx.compile(lambda x, ids: mi.take(x, ids))

# Each takes a value and a number that is out of bounds unless it is below SIZE.
CHECKED_OPS = (
    lambda x, n: mi.take(x, lazy([0, n, 2, 1])),
    lambda x, n: mi.index_add(x, lazy([n]), 1.0),
    lambda x, n: mi.segment_reduce(x, lazy([0, 0, 0, 0, n])),
    lambda x, n: mi.embedding_bag(x[:, None], lazy([n, 0, 1, 2]), np.arange(SIZE + 1))[:, 0],
    lambda x, n: compiled_take(x, mx.array([0, n, 2, 1])),
    lambda x, n: mx.vmap(lambda ids: mi.take(x, ids))(mx.array([0, n, 2, 1])),
    lambda x, n: mx.grad(lambda y: (mi.take(y, lazy([n])) * x).sum())(x),
    lambda x, n: x + mi.group_by(lazy([0, 1, n, 2]), SIZE)[n % 2][:SIZE],
)
PLAIN_OPS = (
    mx.add,
    lambda x, y: mi.where(x > 0, x, y),
    lambda x, y: mx.split(mx.concatenate([x, y]), 2)[1],
    lambda x, y: mi.take(mx.minimum(x, y), IDS),
)
READS = (mx.array.tolist, np.array, repr, mx.eval, lambda x: x.sum().item())


class Value(NamedTuple):
    array: mx.array
    faults: set  # the bad numbers that it depends on, as far as no error has answered for them


class Program:
    """Threads take turns, but their kernels overlap. A lazy value stays with its own thread."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.bad_numbers = itertools.count(FIRST_BAD)
        self.lazy = [[] for _ in range(THREADS)]
        self.started = []
        self.errors = 0
        # Faults that an error has answered for beside its own. Other values may yet raise them.
        self.noted = set()

    def values(self):
        return [*self.started, *itertools.chain(*self.lazy)]

    def pick(self, thread):
        values = self.started + self.lazy[thread]
        if not values or self.random.random() < 0.2:
            return Value(mx.ones(SIZE), set())
        return self.random.choice(values)

    def drop(self, value, *lists):
        for values in lists:
            values[:] = [other for other in values if other is not value]

    def share(self, thread, value):
        self.drop(value, self.lazy[thread], self.started)
        self.started.append(value)

    def step(self, thread):
        actions = [self.checked_op, self.plain_op, self.start, self.read, self.discard]
        with mx.stream(self.random.choice([mx.default_device(), *STREAMS])):
            self.random.choices(actions, [4, 3, 2, 2, 3])[0](thread)

    def checked_op(self, thread):
        x, is_bad = self.pick(thread), self.random.random() < 0.3
        number = next(self.bad_numbers) if is_bad else self.random.randrange(SIZE)
        result = self.random.choice(CHECKED_OPS)(x.array, number)
        self.lazy[thread].append(Value(result, x.faults | ({number} if is_bad else set())))

    def plain_op(self, thread):
        x, y = self.pick(thread), self.pick(thread)
        result = self.random.choice(PLAIN_OPS)(x.array, y.array)
        self.lazy[thread].append(Value(result, x.faults | y.faults))

    def start(self, thread):
        chosen = [self.pick(thread) for _ in range(3)]
        mx.async_eval([value.array for value in chosen])
        for value in chosen:
            self.share(thread, value)

    def discard(self, thread):
        self.drop(self.pick(thread), self.lazy[thread], self.started)

    def read(self, thread, value=None):
        value = value or self.pick(thread)
        try:
            self.random.choice(READS)(value.array)
        except IndexError as error:
            self.answer(value, error)
        else:
            assert value.faults <= self.noted, "an error was lost"
        value.faults.clear()
        self.share(thread, value)

    def answer(self, value, error):
        self.errors += 1
        number = int(re.search(r"(?:index|offset) (\d+)", str(error))[1])
        assert number in value.faults, "an error was misplaced, repeated or invented"
        self.noted |= value.faults
        for other in self.values():
            other.faults.discard(number)

    def read_all(self, thread):
        for value in [*self.lazy[thread], *self.started]:
            self.read(thread, value)


@pytest.mark.parametrize("batch", range(3))
def test_no_error_is_lost_misplaced_or_invented(backend, batch):
    errors, programs = 0, 2 if is_slow(backend) else 12
    device = mx.default_device()
    with ExitStack() as stack:
        workers = [
            stack.enter_context(ThreadPoolExecutor(1, None, mx.set_default_device, [device]))
            for _ in range(THREADS)
        ]
        for seed in range(batch * programs, (batch + 1) * programs):
            program = Program(seed)
            for _ in range(STEPS):
                thread = program.random.randrange(THREADS)
                workers[thread].submit(program.step, thread).result()
            for thread, worker in enumerate(workers):
                worker.submit(program.read_all, thread).result()
            errors += program.errors
            del program
            gc.collect()
            for worker in workers:
                worker.submit(lambda: (mx.eval(), mi.check())).result()
    assert errors >= 2 * programs
