# @package hydra
# Unless the user names Hydra's folders, Tunewright names a run's folder after its settings, and Hydra makes none.
run:
  dir: .
sweep:
  dir: .
  subdir: .
