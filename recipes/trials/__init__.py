"""`doctor train=true`: real runs of a tiny model on this machine's devices, each held against a plain one."""
