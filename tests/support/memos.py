"""Two libraries parse the same text again in every run, which is a quarter of a tiny one. Here they do it once."""

import copy
import email
import functools

import yaml

_LOAD = yaml.load
_PARSED = {}


def install():
    yaml.load = _load
    email.message_from_string = functools.cache(email.message_from_string)  # for each package's version


def _load(stream, Loader):
    if "omegaconf" not in Loader.__module__ or not hasattr(stream, "read"):
        return _LOAD(stream, Loader)
    text = stream.read()
    if text not in _PARSED:
        stream.seek(0)  # so that an error names the file
        _PARSED[text] = _LOAD(stream, Loader)
    return copy.deepcopy(_PARSED[text])
