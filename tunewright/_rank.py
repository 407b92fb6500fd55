"""What a rank's process runs. Starting it through this package keeps a user's `recipes` from hiding ours there too."""

import runpy

if __name__ == "__main__":
    runpy.run_module("recipes.distributed.spawn", run_name="__main__", alter_sys=True)
