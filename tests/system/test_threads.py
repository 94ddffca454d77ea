from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from rl_core.system.threads import release_openmp_threads


def test_released_workers_end_and_as_many_return_when_there_is_work():
    def workers_started():
        before = {thread.id for thread in psutil.Process().threads()}
        torch.ones(2**20).exp_()
        return {thread.id for thread in psutil.Process().threads()} - before

    def work():
        usual = torch.get_num_threads()
        torch.set_num_threads(2)
        try:
            workers_started()
            kept = workers_started()
            release_openmp_threads()
            return len(kept), len(workers_started())
        finally:
            torch.set_num_threads(usual)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() == (0, 1)
