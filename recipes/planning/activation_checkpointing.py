"""How many layers must be checkpointed to fit a micro-batch. The plan and the fast path go by the same rule."""

# A GPU's allocator loses some to fragments. The host's memory is for other programs too.
USABLE_SHARE = {"cuda": 0.9, "mps": 0.8, "cpu": 0.5}
WORKING_SHARE = 0.5  # what a layer's backward pass needs, beyond what the layer kept
MLP_TILE = 4096  # tokens


def layers_to_checkpoint(layers: int, layer_bytes: float, input_bytes: float, budget: float) -> tuple[int, bool]:
    """How many, and whether their inputs must wait in host memory too."""
    excess = (layers + WORKING_SHARE) * layer_bytes - budget
    if excess <= 0:
        return 0, False
    needed = int(-(-excess // max(1, layer_bytes - input_bytes)))
    return min(needed, layers), needed >= layers  # one layer is always whole, while it is recomputed
