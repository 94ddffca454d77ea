import json
import math
from itertools import chain, starmap

import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_core.vllm_plugin.buckets import Unpacker, describe_tensor, fill_buckets
from rl_core.vllm_plugin.fingerprints import as_bytes
from rl_core.vllm_plugin.shared_buffer import SharedBuffer, open_buffer

CPU = torch.device("cpu")
SPECS = st.tuples(
    st.lists(st.integers(1, 6), max_size=3), st.sampled_from([torch.bfloat16, torch.float32, torch.uint8])
)


@given(st.lists(SPECS, min_size=1, max_size=5), st.integers(7, 200))
def test_tensors_arrive_whole_through_buckets_of_any_size(specs, size):
    sent = {str(number): (100 * torch.rand(shape)).to(dtype) for number, (shape, dtype) in enumerate(specs)}
    owner = SharedBuffer(size, CPU)
    opened = open_buffer(json.loads(json.dumps(owner.handle)), CPU)
    unpacker = Unpacker(starmap(describe_tensor, sent.items()), CPU)
    buckets = [unpacker.take(opened) for _ in chain(fill_buckets(sent.values(), owner.bytes), ["the last"])]
    torch.testing.assert_close(dict(chain(*buckets)), sent, rtol=0, atol=0)
    assert len(buckets) == math.ceil(sum(len(as_bytes(tensor)) for tensor in sent.values()) / size)
