"""How far a teacher's answers may lie from its stored ones, given the arithmetic on both sides."""

from typing import TYPE_CHECKING, Any

from logitcache.cache.store import Store

if TYPE_CHECKING:
    from logitcache.runtime.devices import Compute

# Each kind of target gives a view's distance: 0 if it is equal, near 1 for another picture.
# These are the limits on (its mean, its largest value), by the coarsest arithmetic on either side.
TOLERANCES = {
    "fp32": (0.002, 0.01),
    "tf32": (0.02, 0.2),
    "fp16": (0.02, 0.2),
    "bf16": (0.12, 0.75),
    "int8": (0.2, 0.75),
    "rounding": (0.12, 0.75),
}


def writers_of(store: Store) -> list[dict[str, Any]]:
    """What the jobs that wrote the shards noted about their arithmetic and their pixels."""
    return [writer for shards in store.shards.values() for writer in shards[0].verify()["writers"]]


def tolerance(store: Store, compute: "Compute", kernels: str, pixels: str | None) -> tuple[float, float]:
    """Arithmetic that is the very same on both sides adds no difference, however coarse it is."""
    now = {"precision": compute.precision, "device": compute.device.type, "pixels": pixels}
    writers = writers_of(store)
    if kernels and all(writer.get("kernels") == kernels for writer in writers):
        kinds = {"fp32", *(writer.get("stored", "fp32") for writer in writers)}
    else:
        kinds = {writer["precision"] for writer in (*writers, now)}
    kinds |= {"tf32" for writer in (*writers, now) if writer["device"] != "cpu"}
    kinds |= {"rounding" for writer in (*writers, now) if writer["pixels"] != "identical"}
    return max(TOLERANCES[kind] for kind in kinds)
