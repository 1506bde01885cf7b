"""A fault that a kernel finds is raised where a dependent value is read, and only there."""

import contextlib
import copy
import io
import operator
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_indexing as mi
from tests.support import process
from tests.support.arrays import lazy, to_mx
from tests.support.marks import METAL_TOOLING
from tests.table import for_ops
from tests.table.record import ORDINARY
from tools.stand_ins import Emulated, PlanExecutor, standing_in

FORKS = pytest.mark.skipif(mx.metal.is_available(), reason="Metal does not survive a fork")


def faulty(index=7, **options):
    return mi.take(mx.arange(5.0), lazy([1, index]), **options)


def raises_fault(index=7):
    return pytest.raises(IndexError, match=rf"^\[take\] index {index} \(at position 1\)")


def a_valid_op_works():
    assert mi.take(mx.arange(5), lazy([4, 0])).tolist() == [4, 0]


def assert_all_is_well():
    a_valid_op_works()
    mi.check()


DLPACK_CPU = (1, 0)
READS = {
    "mx.eval": mx.eval,
    "mx.eval of a tree": lambda x: mx.eval({"a": [mx.ones(2), (x, "text")]}, mx.zeros(1)),
    "mi.eval": mi.eval,
    "item": mx.array.item,
    "tolist": lambda x: x.tolist(),
    "bool": bool,
    "int": int,
    "float": float,
    "complex": complex,
    **({"index": operator.index} if hasattr(mx.array, "__index__") else {}),
    "str": str,
    "repr": repr,
    "format": "{:3d}".format,
    "bytes": bytes,
    "memoryview": memoryview,
    "a file's write": io.BytesIO().write,
    "np.array": np.array,
    "np.asarray": np.asarray,
    "np.array of a list": lambda x: np.array([x, x]),
    "a ufunc": np.sin,
    "DLPack": lambda x: x.__dlpack__(dl_device=DLPACK_CPU),
    "pickle": pickle.dumps,
    "a size that depends on data": lambda x: mi.nonzero(x[None]),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("start", [id, mx.async_eval], ids=["lazy", "started"])
def test_every_read_raises_it_once(backend, start, read):
    total = faulty().sum().astype(mx.int32)
    start(total)
    with raises_fault():
        read(total)
    read(total)
    assert total.item() == 1
    assert_all_is_well()


def test_pytorch_reads_raise_it():
    torch = pytest.importorskip("torch")
    for read in (torch.from_dlpack, torch.tensor, torch.as_tensor):
        with raises_fault():
            read(faulty(stream=mx.cpu))


@pytest.mark.parametrize(
    "read",
    [
        lambda n: np.arange(9)[n],
        lambda n: np.zeros(3).__setitem__(0, n),
        mx.from_dlpack,
        lambda n: mx.linspace(0, n, 3),
        lambda n: mx.zeros((n, 2)),
        lambda n: mx.repeat(mx.ones(2), n),
    ],
)
def test_c_code_that_swallows_the_error_does_not_use_it_up(read):
    count = faulty().sum().astype(mx.int32)
    with raises_fault():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            read(count)
        count.item()
    assert_all_is_well()


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", mx.save),
        ("x.npy", lambda path, x: mx.save(file=path, arr=x)),
        ("x.npz", lambda path, x: mx.savez(path, mx.ones(2), x=x)),
        ("x.npz", mx.savez_compressed),
        ("x.safetensors", lambda path, x: mx.save_safetensors(path, {"x": x})),
        ("x.gguf", lambda path, x: mx.save_gguf(path, {"x": x})),
    ],
)
def test_saving_raises_it_before_a_file_is_touched(tmp_path, name, save):
    path = tmp_path / name
    with raises_fault():
        save(str(path), faulty() + 1)
    assert not path.exists()
    save(str(path), mx.ones(3))
    before = path.read_bytes()
    with raises_fault():
        save(str(path), faulty())
    assert path.read_bytes() == before


KINDS = {
    "a gather": (lambda: faulty(), "index 7 "),
    "a scatter": (lambda: mi.index_add(mx.ones(5), lazy([1, 7]), 1.0), "index 7 "),
    "offsets": (lambda: mi.segment_reduce(mx.ones((5, 4)), lazy([0, 9]), "max"), "offset 9 "),
    "softmax offsets": (lambda: mi.segment_softmax(mx.ones(5), lazy([0, 4, 2])), "offset 2 "),
    "a short source": (lambda: mi.masked_scatter(mx.ones(2), lazy([True] * 2), [1.0]), "a mask"),
    "a row": (lambda: mi.sample(lazy([np.nan, 1]).astype(mx.float32), return_logprobs=True)[1], ""),
}


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_fault_is_raised_by_its_reader_and_leaves_finite_values(
    backend, kind, compiles
):
    compute, phrase = KINDS[kind]
    scaled = (mx.compile if compiles else copy.copy)(lambda scale: compute() * scale)
    result = scaled(mx.array(2.0))
    mx.async_eval(result)
    a_valid_op_works()
    with pytest.raises((IndexError, ValueError), match=phrase or "cannot be sampled"):
        result.tolist()
    assert np.isfinite(result).all()
    assert_all_is_well()


@for_ops()
def test_no_other_op_raises_it(op):
    call = next(op.samples(ORDINARY))
    operands, result = list(map(to_mx, call.arrays)), faulty()
    mx.async_eval(result)
    mx.synchronize()
    mx.eval(op.run(call, operands))
    with raises_fault():
        mx.eval(result)


@pytest.mark.parametrize(
    "use",
    [
        lambda ids: mi.take(mx.arange(9), ids),
        lambda ids: mi.slice_assign(mx.zeros((2, 9)), mx.ones((2, 1)), ids, axis=1),
        lambda ids: mi.sample(mx.zeros((2, 9)), top_k=ids),
        lambda ids: mi.repeat(mx.arange(2), ids, size=4),
        lambda ids: mi.setitem(mx.zeros((9, 9)), (ids, slice(2)), 1),
    ],
    ids=lambda use: use.__code__.co_names[1],
)
def test_an_op_passes_on_the_fault_of_a_computed_argument(use):
    ids = faulty().astype(mx.int32)
    mx.async_eval(ids)
    mx.synchronize()
    result = use(ids)
    del ids
    with raises_fault():
        mx.eval(result)


def test_it_follows_values_after_their_source_is_gone(backend):
    value = faulty()
    for _ in range(20):
        value = value + 1
        mx.async_eval(value)
    with raises_fault():
        value.tolist()


def test_it_stays_with_an_intermediate_value_that_is_held(backend):
    intermediate = faulty() + 1
    mx.async_eval(intermediate.sum())
    a_valid_op_works()
    with raises_fault():
        intermediate.tolist()


def test_it_reaches_both_outputs_of_a_primitive(backend):
    for wanted in (0, 1):
        outputs = mi.group_by(lazy([0, 3]), 3)
        mx.async_eval(outputs[1 - wanted])
        with pytest.raises(IndexError, match="index 3 "):
            outputs[wanted].tolist()


def test_a_very_deep_graph_is_followed():
    value, ids = faulty(), lazy([0, 1])
    for _ in range(30_000):
        value = mi.take(value, ids)
    with raises_fault():
        value.tolist()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_faults_in_one_evaluation_each_go_to_their_own_value(backend, order):
    indices = (7, 3, 9)
    results = [faulty(index) for index in indices]
    mx.async_eval(results)
    for n in order:
        if indices[n] < 5:
            assert results[n].tolist() == [1, 3]
        else:
            with raises_fault(indices[n]):
                results[n].tolist()
    assert_all_is_well()


def test_a_blocking_evaluation_leaves_its_other_values_their_faults(backend):
    first, second = faulty(7), faulty(7)
    with raises_fault():
        mx.eval(first, second)
    with raises_fault():
        second.tolist()


def test_one_error_answers_for_all_the_faults_of_a_value(backend):
    second = faulty(9)
    both = faulty(7) + second
    with raises_fault(7) as caught:
        both.tolist()
    assert ["[take] index 9 " in note for note in caught.value.__notes__] == [True]
    assert (both + 1).tolist() == [3, 1]
    with raises_fault(9):
        second.tolist()
    assert_all_is_well()


def test_a_discarded_or_unevaluated_result_fails_nothing(backend):
    never_evaluated = faulty()
    mx.async_eval(faulty() + 1)
    mi.eval(mx.ones(2) + 1)
    assert_all_is_well()
    del never_evaluated


def test_other_modes_raise_nothing(backend):
    mi.eval([faulty(mode=mode) for mode in ("fill", "drop", "clip", "wrap")])
    assert_all_is_well()


def test_an_evaluation_that_fails_loses_no_fault():
    result = faulty()

    def evaluate_too_early(x):
        with pytest.raises(ValueError, match="function transformations"):
            mx.eval(result, x)
        return x

    mx.vmap(evaluate_too_early)(mx.ones(2))
    mi.check()
    with raises_fault():
        result.tolist()


def test_tracking_holds_no_array_and_does_not_stop_donation():
    cache, ids = mx.zeros(1 << 20), lazy([5])
    mx.eval(cache)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    for _ in range(5):
        cache = mi.index_add(cache, ids + 0, 1.0)
        mx.async_eval(cache)
        mx.synchronize()
    assert mx.get_peak_memory() < before + cache.nbytes // 2


class TestAskingForFaults:
    def test_check_waits_for_the_stream(self, backend):
        for stream in (None, mx.new_stream(mx.cpu)):
            slow_seven = mx.sort(mx.arange(1 << 19, stream=mx.cpu), stream=mx.cpu)[6:8]
            mx.async_eval(mi.take(mx.arange(7.0), slow_seven, stream=stream))
            with raises_fault():
                mi.check(stream=stream)
            assert_all_is_well()

    @pytest.mark.parametrize("ask", [mi.check, mi.eval])
    def test_a_held_result_is_reported(self, backend, ask):
        result = faulty()
        mx.async_eval(result)
        mx.synchronize()
        a_valid_op_works()
        with raises_fault():
            ask()
        assert result.tolist() == [1, 0]

    def test_another_threads_result_is_not(self, backend):
        with ThreadPoolExecutor(1) as worker:
            result = worker.submit(lambda: mx.async_eval(x := faulty(8)) or x).result()
            assert_all_is_well()
            with raises_fault(8):
                worker.submit(mi.check).result()
        assert result.tolist() == [1, 0]


class TestTransforms:
    def test_a_compiled_function_raises_on_every_bad_run(self, backend):
        lookup, ids = mx.compile(lambda ids: mi.take(mx.arange(5), ids)), mx.array([1, 7])
        for _ in range(2):
            with raises_fault():
                lookup(ids).tolist()
            assert lookup(mx.array([1, 2])).tolist() == [1, 2]

    def test_whichever_of_its_outputs_is_read(self, backend):
        step = mx.compile(mx.value_and_grad(lambda x, ids: mi.take(x, ids).sum()))
        arguments = mx.ones(5), mx.array([1, 7])
        for output in (0, 1, 1, 0):
            with raises_fault():
                step(*arguments)[output].tolist()
        outputs = step(*arguments)
        with raises_fault():
            mx.eval(outputs)
        assert_all_is_well()

    def test_so_does_each_new_derivative_of_one(self, backend):
        lookup, ids = mx.compile(lambda x, ids: mi.take(x, ids)), mx.array([1, 7])
        for _ in range(3):
            with raises_fault():
                mx.grad(lambda x: lookup(x, ids).sum())(mx.ones(5)).tolist()

    @pytest.mark.parametrize(
        "use",
        [
            lambda x, ids: mi.take(x, ids, 0),
            lambda x, ids: mi.embedding(x, ids),
            lambda x, ids: mi.take_along_axis(x, ids[:, None], 0),
            lambda x, ids: mi.gather_nd(x, ids[:, None]),
            lambda x, ids: mi.index_add(mx.zeros((5, 2)), ids, x[:2]),
            lambda x, ids: mi.index_put(x, ids, 0.0),
            lambda x, ids: mi.embedding_bag(x, ids, [0, 2]),
            lambda x, ids: mi.segment_reduce(x, ids),
            lambda x, ids: mi.embedding_bag(x, lazy([0, 1]), ids),
        ],
        ids=lambda use: use.__code__.co_names[1],
    )
    def test_either_pass_finds_it_and_only_one_raises(self, backend, use):
        """The gradient of a sum needs no forward value, so each pass runs without the other."""
        for first in (0, 1):
            outputs = mx.value_and_grad(lambda x: use(x, lazy([1, 7])).sum())(mx.ones((5, 2)))
            with pytest.raises(IndexError, match="out of bounds"):
                mx.eval(outputs[first])
            assert np.isfinite(outputs[1 - first]).all()
            assert_all_is_well()


class TestTraining:
    VOCABULARY, STEPS, BAD_STEP = 11, 30, 3

    @pytest.mark.parametrize(
        ("reads", "compiles"), [("everything", False), ("everything", True), ("the loss", False)]
    )
    def test_a_loop_skips_just_the_bad_batch(self, backend, reads, compiles):
        """The bad token is both an input and a label, so there are two faults, in two passes."""
        mx.random.seed(0)
        model = nn.Sequential(mi.nn.Embedding(self.VOCABULARY, 8), nn.Linear(8, self.VOCABULARY))
        optimizer = optimizers.Adam(0.1)
        optimizer.init(model.trainable_parameters())
        state = [model.state, optimizer.state]

        def loss_of(batch):
            return nn.losses.cross_entropy(model(batch[:, :-1]), batch[:, 1:], reduction="mean")

        def step(batch):
            loss, gradients = nn.value_and_grad(model, loss_of)(batch)
            optimizer.update(model, gradients)
            return loss

        if compiles:
            step = mx.compile(step, inputs=state, outputs=state)
        losses, skipped = [], []
        with mi.patch():
            for number in range(self.STEPS):
                batch = np.arange(self.VOCABULARY)[None]
                batch[0, 4] += 100 * (number == self.BAD_STEP)
                try:
                    loss = step(mx.array(batch))
                    mx.eval(state if reads == "everything" else [], loss)
                    losses.append(loss.item())
                except IndexError:
                    skipped.append(number)
        assert skipped == [self.BAD_STEP]
        assert losses[-1] < 0.1 * losses[0]
        assert all(np.isfinite(value).all() for _, value in tree_flatten(state))


class TestWorkers:
    def test_only_the_bad_job_of_a_thread_pool_fails(self, backend):
        with ThreadPoolExecutor(1) as pool:
            jobs = [pool.submit(lambda i=i: faulty(i).tolist()) for i in (2, 7, 3)]
        with raises_fault():
            jobs[1].result()
        assert [jobs[0].result(), jobs[2].result()] == [[1, 2], [1, 3]]

    def test_a_value_takes_its_fault_to_another_thread(self, backend):
        with ThreadPoolExecutor(1) as worker:
            result = worker.submit(lambda: mx.async_eval(x := faulty()) or x).result()
            with raises_fault():
                (result + 1).tolist()
            worker.submit(assert_all_is_well).result()

    def test_a_value_may_be_read_while_another_thread_evaluates_its_dependents(self):
        result, reads = faulty(stream=mx.cpu), []

        class Pausing(PlanExecutor):
            """Runs in the middle of an evaluation."""

            def run(self, plan, memory, done):
                with ThreadPoolExecutor(1) as reader:
                    reads.append(reader.submit(result.tolist))

        with standing_in(Pausing()):
            mx.eval(mi.cumsum(result))
        with raises_fault():
            reads[0].result()

    @pytest.mark.parametrize("method", [pytest.param("fork", marks=FORKS), "spawn"])
    def test_only_the_bad_job_of_a_process_pool_fails(self, method, tmp_path):
        (tmp_path / "job.py").write_text(
            process.PRELUDE + "def run(shift):\n"
            "    return mi.take(mx.array([1, 2, 3]), mx.array([0, 1]) + shift).tolist()\n"
        )
        script = f"""
            import multiprocessing, job
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                bad, good = pool.apply_async(job.run, [2]), pool.apply_async(job.run, [1])
                print(good.get(), bad.successful())
                bad.get()
        """
        result = process.run(script, "", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
        assert result.stdout == "[2, 3] False\n"
        assert "IndexError: [take] index 3 (at position 1)" in result.stderr


class TestInAFreshProcess:
    FAULT = "mi.take(mx.arange(5), mx.array([1, 6]) + 1)"

    @pytest.mark.parametrize(
        ("prelude", "script"),
        [
            ("", f"mx.eval({FAULT})"),
            ("from mlx.core import eval as run\n", f"run({FAULT})"),
            (
                "import mlx.core as mx\nrun = mx.eval\nmx.eval = lambda *arrays: run(*arrays)\n",
                f"x = {FAULT} + 1; mx.eval(x); x.tolist()",
            ),
        ],
        ids=["the first op", "a name bound earlier", "another library's wrapper"],
    )
    def test_no_route_escapes_the_guards(self, prelude, script):
        result = process.run(script, prelude + process.PRELUDE)
        assert result.stderr.splitlines()[-1].startswith("IndexError: [take] index 7 ")

    @pytest.mark.parametrize(
        "script",
        [
            f"mx.async_eval(held := {FAULT})",
            f"import sys; mx.async_eval(held := {FAULT} + 1); sys.exit(0)",
            "import threading; held = []; threading.Thread("
            f"target=lambda: mx.async_eval(held.append({FAULT}), held)).start()",
        ],
        ids=["end of script", "sys.exit", "finished thread"],
    )
    def test_a_result_held_unread_at_exit_fails_the_process(self, script):
        result = process.run(f"print('buffered output'); {script}")
        assert result.returncode == 1
        assert result.stderr.count("[take] index 7 (at position 1) is out of bounds") == 1
        assert result.stdout == "buffered output\n"

    @FORKS
    def test_a_forked_child_neither_waits_for_nor_reports_its_parents_work(self):
        result = process.run(
            """
            import os, sys
            mx.set_default_device(mx.cpu)
            mx.async_eval(held := mi.take(mx.arange(5), mx.sort(mx.arange(1 << 22))))
            if os.fork() == 0:
                atexit._run_exitfuncs()
                os._exit(0)
            print(os.wait()[1])
        """,
            "import atexit\n" + process.PRELUDE,
        )
        assert result.stdout == "0\n"
        assert result.stderr.count("never read") == 1

    def test_caught_and_discarded_faults_leave_no_trace(self):
        result = process.run(f"""
            held = [{self.FAULT}, {self.FAULT}]
            for read, value in zip((mx.eval, memoryview), held):
                try:
                    read(value)
                except IndexError:
                    print("caught")
            mx.async_eval({self.FAULT})
        """)
        assert (result.returncode, result.stdout, result.stderr) == (0, "caught\n" * 2, "")


class LateHandlers(Emulated):
    """Metal may signal that a result is ready before it calls the completion handlers."""

    def __init__(self):
        super().__init__()
        self.handlers = []

    def complete(self, handler):
        self.handlers += filter(None, [handler])

    def call_handlers(self):
        for handler in self.handlers:
            handler()


class TestLateCompletionHandlers:
    pytestmark = METAL_TOOLING

    def test_a_read_does_not_miss_the_fault(self):
        with standing_in(LateHandlers()) as gpu:
            with raises_fault():
                faulty().tolist()
            gpu.call_handlers()
            assert_all_is_well()

    def test_neither_async_eval_nor_an_unrelated_read_waits_for_them(self):
        with standing_in(LateHandlers()) as gpu:
            result = faulty()
            mx.async_eval(result)
            mx.async_eval(later := result + 1)
            a_valid_op_works()
            gpu.call_handlers()
            with raises_fault():
                later.tolist()

    def test_check_waits_for_them_without_the_gil(self):
        with standing_in(LateHandlers()) as gpu:
            mx.async_eval(faulty())
            threading.Timer(0.2, gpu.call_handlers).start()
            with raises_fault():
                mi.check()
