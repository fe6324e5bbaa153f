"""A rotary embedding with repeated key heads, scheduled by hand: only the store sees the copies."""

import torch

from torch_fuser import Fusion

device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = [torch.randn(shape, device=device) for shape in [(2, 10, 64), (10, 64), (10, 64)]]

fusion = Fusion()
k, cos, sin = map(fusion.input, inputs)
rotated = k * cos + fusion.cat([-k[..., 32:], k[..., :32]], -1) * sin
repeated = rotated.repeat_interleave(4, 0)
out = fusion.output(repeated)

heads, copies, tokens, columns = repeated.root  # the axes before the reshape merged two of them
repeated.set_loop_domain([heads, tokens, columns, copies])
repeated.merge(0, 1).parallelize(0, "block_x")
fusion.schedule_loop_domains_like(repeated)
fusion.inline_most()
rotated.inline_at(2)  # outside the loop over the copies

print(fusion.source())
k, cos, sin = inputs
expected = k * cos + torch.cat([-k[..., 32:], k[..., :32]], -1) * sin
torch.testing.assert_close(fusion.run(*inputs)[0], expected.repeat_interleave(4, 0))
