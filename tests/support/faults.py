"""Faults that can be planted in the fast path, each with the part that it should cost."""

from unittest import mock

import torch

from plugins.fast import attention, lora
from plugins.fast.frozen import FrozenLayers
from plugins.fast.parts import Part, kernels


def _instead(owner, name, faulty):
    """`faulty` gets the usual function before its arguments."""
    usual = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *arguments, **named: faulty(usual, *arguments, **named))


def _leaking_rows():
    """Each row also sees the last token of the row before it."""
    last = []

    def one_row(usual, query, key, value, *settings):
        seen = [torch.cat([before, own]) for before, own in zip(last, (key, value), strict=False)]
        last[:] = [states[-1:].detach() for states in (key, value)]
        return usual(query, *seen or (key, value), *settings)

    return _instead(attention, "_attend_one_row", one_row)


def _wrong_scale():
    return _instead(lora, "_adapter", lambda usual, layer: (one := usual(layer)) and one._replace(scale=one.scale / 2))


def _wrong_rotary_sign():
    return _instead(kernels(), "rotate", lambda usual, x, cos, sin, back: usual(x, cos, -sin, back=back))


def _lost_window():
    return _instead(
        attention, "_attend_one_row", lambda usual, q, k, v, scale, _, *rest: usual(q, k, v, scale, None, *rest)
    )


def _dropped_gradient_term():
    """The input's gradient lacks what comes through the adapter."""
    return _instead(FrozenLayers, "backward", lambda usual, frozen, dy, d_narrow, a: usual(frozen, dy, 0 * d_narrow, a))


FAULTS = {
    "rows that leak": (Part.ATTENTION, _leaking_rows),
    "a wrong LoRA scale": (Part.LORA, _wrong_scale),
    "a wrong rotary sign": (Part.KERNELS, _wrong_rotary_sign),
    "a lost window": (Part.ATTENTION, _lost_window),
    "a dropped gradient term": (Part.LORA, _dropped_gradient_term),
}
