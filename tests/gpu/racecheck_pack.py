"""Builds kernels in a form whose synchronisation racecheck can follow.

`python -m tests.gpu.racecheck_pack` leaves the pack where sanitize.py looks for it. No barrier is
added or moved: more threads take part in two that are there. The warp sync before a release goes,
so this build does not check it.
"""

import os
from unittest.mock import patch

from tests.gpu.sanitize import misleads_racecheck, one_of_each_template, racecheck_folder
from tests.support.patched_packs import build_patched_pack
from torch_cutlass.catalog.geometry import WARP_THREADS, geometry
from torch_cutlass.catalog.manifest import Manifest, pack_file
from torch_cutlass.codegen.build import build_launcher


def release_by_every_lane():
    """racecheck credits an arrival to its own lane alone, even after a warp sync."""
    from torch_cutlass.dsl.pipeline import Pipeline
    from torch_cutlass.dsl.sm90.mainloop import Consumer

    init = Pipeline.init

    def release(self):
        pipeline = self._pipeline
        empty, blocks = pipeline.empty[self._previous.value], pipeline.spec.cluster_size
        if blocks == 1:
            empty.arrive(None)
            return
        for peer in range(blocks):
            empty.in_block(pipeline.first_peer + peer).arrive(None)

    patch.object(Consumer, "_release_previous", release).start()
    patch.object(Pipeline, "init", lambda self, warps: init(self, WARP_THREADS * warps)).start()


def bring_loaders_to_the_math_barrier():
    """racecheck loses a block's barrier for warps that had no part in a named one before it."""
    from torch_cutlass.dsl.pipeline import Producer
    from torch_cutlass.dsl.sm90 import decode

    close, drained = Producer.close, decode.drained_barrier

    def widened(shape):
        return drained(shape)._replace(threads=shape.threads)

    def close_and_meet(self):
        close(self)
        if self._spec.schedule == "decode":
            widened(geometry(self._spec)).sync()

    patch.object(Producer, "close", close_and_meet).start()
    patch.object(decode, "drained_barrier", widened).start()


def patch_kernels():
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    release_by_every_lane()
    bring_loaders_to_the_math_barrier()


if __name__ == "__main__":
    specs = list(filter(misleads_racecheck, one_of_each_template(Manifest(archs=[90]))))
    build_launcher(racecheck_folder())
    print(build_patched_pack(specs, racecheck_folder() / pack_file("racecheck"), patch_kernels))
