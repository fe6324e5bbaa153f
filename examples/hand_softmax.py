"""Softmax scheduled by hand: a block for each row, which stays in registers between the passes."""

import torch

from torch_fuser import Fusion

x = torch.randn(6, 1000, device="cuda" if torch.cuda.is_available() else "cpu")

fusion = Fusion()
loaded = fusion.input(x).clone()
exps = (loaded - loaded.amax(1, keepdim=True)).exp()
out = fusion.output(exps / exps.sum(1, keepdim=True))

out.split(1, 4).split(1, 64).reorder(0, 2, 1, 3)  # [row, thread, iteration, element]
out.parallelize(0, "block_x").parallelize(1, "thread_x")
fusion.schedule_loop_domains_like(out)
for tensor in (loaded, out):
    tensor.parallelize(-1, "vectorize")
fusion.inline_most()

print(fusion.source())
torch.testing.assert_close(fusion.run(x)[0], x.softmax(1))
