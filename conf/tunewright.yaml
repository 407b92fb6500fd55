# A user's primary config lists this to take the defaults of whichever recipe the command names.
defaults:
  - _recipe  # recipes/config/hydra_app.py stores it for each command
