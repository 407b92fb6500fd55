"""Handles the images in rows: where each one is, how it is decoded, and what a model's processor makes of it.

references.py  the `Image` reference, which is all that a prepared row keeps of an image
sources.py     turns a row's path, URL or bytes into a checked reference
decoding.py    turns an image's bytes into pixels
locator.py     finds an image inside its data file, and reads it back from there
vision.py      turns images into a model's tokens and tensors

Pillow is imported when the first image is decoded.
"""
