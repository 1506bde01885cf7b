"""An embedding table split by rows over two processes on loopback."""

import json
import socket
from contextlib import ExitStack

import numpy as np

from tests.support import process

RANKS, ROWS, WIDTH = 2, 10, 3
IDS = [[0, 9, 4], [5, 4, 4]]

SCRIPT = f"""
import json
mx.set_default_device(mx.cpu)
world = mx.distributed.init(strict=True, backend="ring")
share = {ROWS} // world.size()
first = world.rank() * share
table = mx.arange({ROWS * WIDTH}.0).reshape({ROWS}, {WIDTH})

def loss(shard):
    rows = mx.distributed.all_sum(mi.embedding(shard, mx.array({IDS}) - first, mode="fill"))
    return (rows * rows).sum() / 2, rows

(_, rows), gradient = mx.value_and_grad(loss)(table[first : first + share])
mi.eval(rows, gradient)
print(json.dumps([world.size(), rows.tolist(), gradient.tolist()]))
"""


def free_addresses():
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(RANKS)
        ]
        return [[f"127.0.0.1:{server.getsockname()[1]}"] for server in servers]


def test_a_split_table_gives_the_values_and_gradients_of_the_whole(tmp_path):
    hosts = tmp_path / "hosts.json"
    hosts.write_text(json.dumps(free_addresses()))
    with ExitStack() as stack:
        ranks = []
        for rank in range(RANKS):
            ranks.append(process.start(SCRIPT, MLX_HOSTFILE=str(hosts), MLX_RANK=str(rank)))
            stack.callback(ranks[-1].kill)
        results = [process.finish(rank) for rank in ranks]
    assert [result.returncode for result in results] == [0] * RANKS, results
    sizes, rows, gradients = zip(*(json.loads(result.stdout) for result in results), strict=True)

    table = np.arange(ROWS * WIDTH).reshape(ROWS, WIDTH)
    uses = np.bincount(np.ravel(IDS), minlength=ROWS)
    assert sizes == (RANKS,) * RANKS
    np.testing.assert_array_equal(rows, [table[IDS]] * RANKS)
    np.testing.assert_array_equal(np.concatenate(gradients), table * uses[:, None])
