"""Hydra's config files. This module makes them package data."""
