"""How many layers must be checkpointed to fit a micro-batch. The plan and the fast path go by the same rule."""

# The share of a device's free memory that a run may count on. A GPU's allocator loses some to fragments, and the
# host's memory is for other programs too.
USABLE_SHARE = {"cuda": 0.9, "mps": 0.8, "cpu": 0.5}
WORKING_SHARE = 0.5  # the further memory that a layer's backward pass needs, as a share of what the layer kept
MLP_TILE = 4096  # the tokens that a tiled MLP computes at a time


def layers_to_checkpoint(layers: int, layer_bytes: float, input_bytes: float, budget: float) -> tuple[int, bool]:
    """Return how many layers to checkpoint to stay within `budget`, and whether to offload their inputs to the host.

    A layer keeps `layer_bytes` for its backward pass, or only `input_bytes` if it is checkpointed.
    """
    excess = (layers + WORKING_SHARE) * layer_bytes - budget
    if excess <= 0:
        return 0, False

    saving_per_layer = max(1, layer_bytes - input_bytes)
    needed = int(-(-excess // saving_per_layer))  # rounded up
    # Checkpointing the last layer too saves nothing, since one layer is always whole while it is recomputed.
    must_offload = needed >= layers
    return min(needed, layers), must_offload
