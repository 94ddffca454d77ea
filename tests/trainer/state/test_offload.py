import torch

from rl_core.trainer.state import offload


def test_offloading_crosses_pages_keeps_views_and_reuses_its_pages(monkeypatch):
    monkeypatch.setattr(offload, "PAGE_BYTES", 64)
    buffer = torch.randn(50)
    tensors = [torch.randn(3).bfloat16(), buffer[:20], torch.tensor(7.0), buffer[20:]]
    scratch = torch.ones(1000)
    offloader = offload.Offloader(torch.device("cpu"))
    addresses = []
    for _ in range(2):
        buffer += 1
        before = [tensor.clone() for tensor in tensors]
        offloader.park(tensors, [scratch])
        offloader.park(tensors, [scratch])
        assert not any(tensor.untyped_storage().nbytes() for tensor in (*tensors, scratch))
        offloader.unpark()
        torch.testing.assert_close(tensors, before, rtol=0, atol=0)
        addresses.append([page.data_ptr() for page in offloader.pages])
    assert addresses[0] == addresses[1] and len(addresses[0]) == 4
    assert not scratch.any()
