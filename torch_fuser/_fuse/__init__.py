"""torch_fuser.fuse: an FX graph in, and a fused module out."""
