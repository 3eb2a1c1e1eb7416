"""`check`: prove that a cache is whole and still reproduces."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from logitcache import console
from logitcache.cache import inventory, recorded
from logitcache.cache import local as locals_
from logitcache.cache import manifest as manifests
from logitcache.cache.grid import Grid
from logitcache.cache.local import Local
from logitcache.cache.recorded import Recording
from logitcache.cache.segments import DamagedList
from logitcache.cache.store import HEAD
from logitcache.config.commands import CheckConfig
from logitcache.errors import CacheError, LogitcacheError, some
from logitcache.remote.url import Location, Url
from logitcache.replay import open_cache, probes
from logitcache.replay.pairing import Pairing
from logitcache.runtime import processes, ranks
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.runtime.ranks import World
from logitcache.stages.check import verify
from logitcache.targets.store import TargetStore

if TYPE_CHECKING:
    from logitcache.stages.check.teacher import Rerun


@dataclass(frozen=True)
class Problem:
    kind: str
    """One of the kinds in docs/commands.md."""
    message: str


@dataclass
class CheckResult:
    ok: bool = True
    error: float | None = None
    """Mean absolute difference of the probabilities at the stored classes. None if the teacher did not run."""
    diff_rate: float | None = None
    """Share of the top-k places that hold another class."""
    embedding_error: float | None = None
    """Mean distance between the stored embeddings and the teacher's, relative to their length."""
    views: int = 0
    """How many were replayed."""
    pixels: str | None = None
    """By the probes: identical, rounding or different."""
    epochs: int = 0
    """Complete ones."""
    problems: list[Problem] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    """Files that `repair` took away."""
    unverified: list[str] = field(default_factory=list)
    """What the verdict does not cover, each with the way to verify it."""


class _Findings:
    def __init__(self, repair: bool) -> None:
        self.result, self._repair = CheckResult(), repair

    def add(self, error: CacheError, culprit: Location | None = None) -> None:
        self.result.problems.append(Problem(error.kind, str(error)))
        self.result.ok = False
        if self._repair and culprit and culprit.exists():
            if culprit.suffix == ".mdb":
                culprit.unlink()
            else:  # small, and perhaps worth a look
                aside: Any = culprit.with_name(culprit.name + ".damaged")
                culprit.replace(aside)
            self.result.repaired.append(str(culprit))

    @contextlib.contextmanager
    def noting(self, culprit: Location | None = None) -> Iterator[None]:
        try:
            yield
        except CacheError as error:
            self.add(error, culprit)


@puts_back_settings
def check(config: CheckConfig) -> CheckResult:
    """Problems with the cache are returned, not raised."""
    if config.repair and isinstance(config.cache, Url):
        config.cache.require_writable()
    if config.no_teacher:
        processes.adopt_slurm()
        return _on_all_ranks(config, None)
    from logitcache.stages.check.teacher import with_rerun

    return with_rerun(config, _on_all_ranks)


def _on_all_ranks(config: CheckConfig, rerun: "Rerun | None") -> CheckResult:
    with ranks.joined(rerun.compute.device if rerun else None) as world:
        findings = _Findings(config.repair)
        try:
            store = recorded.open_either(config.cache, TargetStore)
        except CacheError as error:
            manifest = config.cache / manifests.NAME if error.kind == "manifest" else None
            findings.add(error, (error.path if isinstance(error, DamagedList) else manifest) if world.leads else None)
            return findings.result
        _check(config, store, findings, rerun, world)
        results = world.gather(findings.result)
    result = results[0]
    result.problems = list(dict.fromkeys(problem for each in results for problem in each.problems))
    result.repaired, result.ok = [path for each in results for path in each.repaired], not result.problems
    if result.repaired and world.leads:
        inventory.update(config.cache)
    return result


def _check(
    config: CheckConfig, store: TargetStore | Recording, findings: _Findings, rerun: "Rerun | None", world: World
) -> None:
    result, local, located = findings.result, Local(), None
    with findings.noting(store.folder / locals_.NAME if world.leads else None):
        local = Local.read(store.folder)
    part = (config.part[0] * world.size + world.rank, config.part[1] * world.size)
    if isinstance(store, Recording):
        _completeness(store, local, findings)
        _shards(store, findings, world, part, None)
        result.epochs = len(store.complete_epochs())
        result.unverified.append("The items and the teacher. `Replay` verifies each item, and `record` the teacher.")
        return
    with findings.noting(store.folder / HEAD if world.leads else None):
        store.head()
    _completeness(store, local, findings)
    with findings.noting():
        result.pixels = "different"
        result.pixels = probes.verify(store.manifest).word
    _shards(store, findings, world, part, None if result.pixels == "different" else open_cache.pairing_of(store))
    result.epochs = len(store.complete_epochs())
    with findings.noting():
        located = open_cache.find_images(
            store, config.data, config.unlabelled, config, thorough=config.all, local=local
        )
        open_cache.notices(store, located)
        if located.unhashed:
            result.unverified.append(
                f"{located.unhashed:,} images were not hashed, except those in the replayed views, because the data "
                "is large. One that has changed but kept its size can pass. `logitcache check --all` hashes them all."
            )
        for problem in open_cache.image_problems(located):
            findings.add(problem)
    try:
        result.unverified += rerun.load(store, local) if rerun else []
    except CacheError as error:
        findings.add(error)
    except LogitcacheError as error:
        if result.ok:
            raise
        console.warn(f"The teacher was not run. {error}")  # what has been found must still be told
    replayer = None
    if located:
        with findings.noting():
            options = rerun.compute.worker_options if rerun else _cpu_workers(config)
            replayer = verify.Replayer(config, store, located, options, part)
            if rerun and rerun.teacher:
                rerun.compare(store, replayer, result.pixels)
            else:
                replayer.render()
    result.views = sum(world.gather(replayer.views if replayer else 0))
    if rerun:
        comparison = rerun.comparison.merged(world.gather(rerun.comparison))
        result.error = comparison.figure("error")
        result.diff_rate = comparison.figure("diff_rate")
        result.embedding_error = comparison.figure("embedding_error")
        if problem_found := comparison.problem():
            findings.add(problem_found)


def _cpu_workers(config: CheckConfig) -> processes.WorkerOptions:
    workers, _ = processes.split_cores(processes.cores(), "cpu", config.workers)
    return processes.WorkerOptions(workers, config.start_method)


def _completeness(store: Grid, local: Local, findings: _Findings) -> None:
    lacking = [
        cell for epoch in sorted({*range(local.epochs), *store.started_epochs()}) for cell in store.lacking(epoch)
    ]
    if lost := [f"shards/{cell}-*.mdb" for cell in lacking if cell.epoch < local.finished]:
        findings.add(
            CacheError(f"Missing from {store.folder}: {some(lost)}. {store.maker} makes them again.", "missing_shard")
        )
    if unfinished := [cell for cell in lacking if cell.epoch >= local.finished]:
        epochs, rows = sorted({cell.epoch for cell in unfinished}), sum(cell.end - cell.start for cell in unfinished)
        findings.add(
            CacheError(
                f"Incomplete epoch(s) {some(epochs)}: shards for {rows:,} views are to come, from {unfinished[0]}. "
                f"{store.maker} carries on. {len(store.complete_epochs())} complete epoch(s) can be used now.",
                "incomplete_epoch",
            )
        )


def _strays(store: Grid, findings: _Findings) -> None:
    for path in store.strays:
        lost_list = int(path.name[1:].partition("-")[0]) >= len(store.sizes)
        reason = (
            "its sample list is missing. Run `logitcache save --append`; if this stays, delete the shard"
            if lost_list
            else "it has no place here"
        )
        error = CacheError(f"The shard {path} cannot be used: {reason}.", "samples" if lost_list else "damaged_shard")
        findings.add(error, None if lost_list else path)


def _shards(store: Grid, findings: _Findings, world: World, part: tuple[int, int], pairing: Pairing | None) -> None:
    """Reads every record, and takes the damaged shards out of `store`. Drifted draws are no fault of a shard."""
    if world.leads:
        _strays(store, findings)
    mine = [(cell, shard) for cell, shards in store.shards.items() for shard in shards][part[0] :: part[1]]
    damaged = []
    with console.Progress("reading", sum(cell.end - cell.start for cell, _ in mine)) as progress:
        for cell, shard in mine:
            try:
                verify.read_whole(store, pairing, cell, shard)
            except CacheError as error:
                findings.add(error, shard.path)
                damaged.append(shard.path)
            progress.advance(cell.end - cell.start)
    bad = {path for paths in world.gather(damaged) for path in paths}
    whole = {cell: [shard for shard in shards if shard.path not in bad] for cell, shards in store.shards.items()}
    store.shards = {cell: shards for cell, shards in whole.items() if shards}
