"""torch_fuser.Fusion: one kernel, defined and scheduled by hand."""
