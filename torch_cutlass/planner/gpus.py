"""What the planner needs to know of a GPU."""

from dataclasses import dataclass

MIB = 1 << 20


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: int
    sms: int
    l2_bytes: int
    # Peak, in bytes a second.
    bandwidth: float
    # Clusters of 1, 2, ... 8 blocks that are resident at once, at one block to an SM.
    resident_clusters: tuple[int, ...] = ()
    # Whether those are the clusters of a green context, and not of all its SMs.
    is_partition: bool = False
    # Whether a launch can reach more SMs than those clusters take, which are for other work.
    is_carved_out: bool = False

    @property
    def description(self) -> str:
        return f"the {self.name} (sm_{self.arch})"

    def holds(self, cluster_size: int) -> bool:
        """A slice of a GPU may have no room for a large cluster."""
        return 0 not in self.resident_clusters[cluster_size - 1 : cluster_size]

    def workers(self, cluster_size: int, sm_margin: int = 0) -> int:
        """Clusters to launch so that `sm_margin` SMs stay free."""
        fitting = (self.sms - sm_margin) // cluster_size
        resident = self.resident_clusters[cluster_size - 1 : cluster_size]
        return max(1, min((fitting, *resident)))


_HOPPER_CLUSTERS = (132, 66, 39, 30, 22, 17, 15, 15)

GPUS: dict[str, Gpu] = {
    gpu.name: gpu
    for gpu in (
        Gpu("H100", 90, 132, 50 * MIB, 3.35e12, _HOPPER_CLUSTERS),
        Gpu("H200", 90, 132, 60 * MIB, 4.8e12, _HOPPER_CLUSTERS),
        Gpu("B200", 100, 148, 126 * MIB, 8e12),
        Gpu("A100", 80, 108, 40 * MIB, 2.04e12),
        Gpu("L40S", 89, 142, 96 * MIB, 0.864e12),
        Gpu("T4", 75, 40, 4 * MIB, 0.32e12),
    )
}
