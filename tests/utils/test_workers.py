import os

import pytest

from pipeline.utils.errors import PipelineError
from pipeline.utils.workers import WorkerPool, split_into_chunks


@pytest.mark.integration
def test_results_keep_input_order_and_crash_affects_only_its_item():
    crashing_numbers = {13, 14, 77}

    def double_numbers(numbers):
        if crashing_numbers.intersection(numbers):
            os._exit(1)
        return [2 * number for number in numbers]

    chunks = split_into_chunks(range(90), 4)
    with WorkerPool(double_numbers, on_crash=str) as pool:
        results = [result for chunk_results in pool.map(chunks) for result in chunk_results]
    expected = [str(number) if number in crashing_numbers else 2 * number for number in range(90)]
    assert results == expected


def test_worker_that_always_crashes_raises_instead_of_failing_each_item():
    with WorkerPool(lambda _: os._exit(1), on_crash=str) as pool, pytest.raises(PipelineError):
        list(pool.map([[1]]))
