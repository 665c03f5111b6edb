"""A Beam plugin, which a remote runner's SDK processes import as they start on a Transform job.

They are outside the stage's tree, where no budget or verdict can cover them. So they get no GPU,
unless their environment asks for growth, and with that for a GPU.
"""

import os

if os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") != "true":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
