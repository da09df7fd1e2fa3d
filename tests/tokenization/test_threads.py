import numpy as np

from lmaudit.tokenization.threads import map_batches


def test_batches_keep_their_order_and_an_oversized_one_is_not_prefetched():
    sizes, started = np.array([4, 6, 10, 500, 500, 10, 10]), []
    seen = [
        (rows, list(started))
        for rows in map_batches(lambda rows: started.append(rows.start) or rows, sizes, 10)
    ]
    assert [list(sizes[rows]) for rows, _ in seen] == [[4, 6], [10], [500], [500], [10], [10]]
    assert [max(before) for _, before in seen[2:4]] == [3, 4]
