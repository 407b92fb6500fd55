"""A stand-in for GPUs, on which a real run takes its CUDA branches.

Tensors are labelled as CUDA's, but live and are computed on the host. So it finds mixed devices and dtypes and wrong
logic, and it counts launches, bytes and waits. It proves no CUDA kernel's values, no stream's order, and no speed.
"""

import json
from pathlib import Path

from tests.support.forked import python
from tests.support.runs import torchrun


def on_standin(recipe, *overrides, has_values=True, ranks=1, code=0):
    """The report of a run, which `hardware=` and `devices=` describe a machine for."""
    flags = [] if has_values else ["--without-values"]
    launcher, settings = (torchrun(ranks), [f"devices={ranks}", "train.ddp_backend=gloo"]) if ranks > 1 else ([], [])
    done = python(*launcher, "-m", f"{__name__}.run", *flags, recipe, *overrides, *settings, code=code)
    return done if code else json.loads(Path("standin.json").read_text())


def own_waits_in_passes(step):
    """Of a backward pass, a wait is known only by its node. TRL's head and losses make the ones that are let pass."""
    of_trl = ("MaskedScatterBackward0", "IndexBackward0")
    inside = (wait for wait in step["waits"] if wait["in_pass"])
    return [wait for wait in inside if not (wait["place"].startswith("trl/") or wait["why"] in of_trl)]
