import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.slow


def test_ranks_agree_on_every_call(tmp_path):
    # The groups are never destroyed: PyTorch can hang as it frees one just after a collective.
    run_python(
        f"""
        import torch, torch.distributed as dist
        from tests.features.distributed.in_step import check
        def body(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/meet", rank=rank, world_size=2)
            check("cpu", "{tmp_path}")
        torch.set_num_threads(1)
        torch.multiprocessing.start_processes(body, nprocs=2, start_method="fork")
        """,
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME="lo",
    )
