"""A transpose scheduled by hand: tiles in a snake's order, through swizzled shared memory."""

import torch

from torch_fuser import Fusion

x = torch.randn(100, 70, device="cuda" if torch.cuda.is_available() else "cpu")

fusion = Fusion()
source = fusion.input(x)
transposed = source.transpose(0, 1)
out = fusion.output(transposed)
tile = source.cache("shared")

out.split(1, 32).split(0, 32).reorder(0, 2, 1, 3)  # [tile row, tile column, row, column]
out.swizzle2d(0, 1).merge(0, 1).parallelize(0, "block_x")
fusion.schedule_loop_domains_like(out)
tile.reorder(0, 2, 1).swizzle(1, 2)  # it is read along the other axis, from 32 different banks
for tensor in (tile, transposed, out):
    tensor.split(1, 8).parallelize(2, "thread_y").parallelize(3, "thread_x")
fusion.inline_most()

print(fusion.source())
torch.testing.assert_close(fusion.run(x)[0], x.t())
