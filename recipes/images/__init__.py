"""Images in rows: where each is, how it is decoded, and what a model's processor makes of it.

Rows hold only references. Pillow is imported when the first image is decoded.
"""
