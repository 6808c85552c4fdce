"""Builds the kernels that read scales from a stage in a form that racecheck can follow.

One lane releases a stage for its whole warp, after a warp sync. racecheck credits that arrival to
the one lane, and so reports the reads of all others. Here every lane arrives, at the same place.

`python tests/gpu/racecheck_pack.py` leaves the pack where sanitize.py looks for it.
"""

import os
import sys
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpu.sanitize import every_lane_folder, needs_every_lane, one_of_each_template
from patched_packs import build_patched_pack

from torch_cutlass.catalog.geometry import WARP_THREADS
from torch_cutlass.catalog.manifest import Manifest, pack_file
from torch_cutlass.codegen.build import build_launcher


def release_by_every_lane():
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    from torch_cutlass.dsl import ptx
    from torch_cutlass.dsl.pipeline import Pipeline
    from torch_cutlass.dsl.sm90.mainloop import Consumer

    init = Pipeline.init

    def release(self):
        pipeline = self._pipeline
        empty, blocks = pipeline.empty(self._cursor.previous), pipeline.spec.cluster_size
        if blocks == 1:
            ptx.arrive(empty, None)
            return
        for peer in range(blocks):
            ptx.arrive(ptx.in_block(empty, pipeline.first_peer + peer), None, "shared::cluster")

    patch.object(Consumer, "_release_previous", release).start()
    patch.object(Pipeline, "init", lambda self, warps: init(self, WARP_THREADS * warps)).start()


if __name__ == "__main__":
    specs = list(filter(needs_every_lane, one_of_each_template(Manifest(archs=[90]))))
    folder = every_lane_folder()
    build_launcher(folder)
    print(build_patched_pack(specs, folder / pack_file("every_lane"), release_by_every_lane))
