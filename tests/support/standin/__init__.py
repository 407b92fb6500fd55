"""A stand-in for GPUs, on which a real run takes its CUDA branches.

Tensors are labelled as CUDA's, but live and are computed on the host. So it finds mixed devices and dtypes and wrong
logic, and it counts launches, bytes and waits. It proves no CUDA kernel's values, no stream's order, and no speed.
"""

import json
from collections import Counter
from pathlib import Path

from tests.support.forked import python
from tests.support.runs import torchrun


def on_standin(recipe, *overrides, has_values=True, ranks=1, code=0, env=None):
    """The report of a run, which `hardware=` and `devices=` describe a machine for."""
    flags = [] if has_values else ["--without-values"]
    launcher, settings = (torchrun(ranks), [f"devices={ranks}", "train.ddp_backend=gloo"]) if ranks > 1 else ([], [])
    done = python(*launcher, "-m", f"{__name__}.run", *flags, recipe, *overrides, *settings, code=code, env=env)
    return done if code else _report_of(done)


def command_on_standin(name, hardware, *arguments, env=None):
    """The ledger of a command such as `predict`, on one GPU of the kind that `hardware=` names."""
    return _report_of(python("-m", f"{__name__}.command", name, hardware, *arguments, env=env))


def _report_of(process):
    return json.loads(Path("standin.json").read_text()) | {"printed": process.stdout}


def own_waits(ledger):
    """How often Tunewright's own code waited for the GPU, by file."""
    files = Counter()
    for wait in ledger["waits"]:
        if wait["place"].startswith(("recipes/", "plugins/")):
            files[wait["place"].partition(":")[0]] += wait["times"]
    return dict(files)


def own_waits_in_passes(step):
    """Of a backward pass, a wait is known only by its node. TRL's head and losses make the ones that are let pass."""
    of_trl = ("MaskedScatterBackward0", "IndexBackward0")
    inside = (wait for wait in step["waits"] if wait["in_pass"])
    return [wait for wait in inside if not (wait["place"].startswith("trl/") or wait["why"] in of_trl)]
