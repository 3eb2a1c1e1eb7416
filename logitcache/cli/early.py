"""Refuses a wrong path before a command spends seconds on importing torch. The commands check these again."""

from pathlib import Path
from typing import Any

from logitcache import outputs
from logitcache.config.fields import several

_OUTPUTS = {
    "build": ["output"],
    "eval": ["predictions", "html"],
    "predict": ["output"],
    "export": ["output"],
    "compare": ["html"],
    "inspect": ["html", "suspects", "to_label"],
}


def refuse_wrong_paths(command: str, config: Any) -> None:
    outputs.require_free(config, *_OUTPUTS.get(command, ()))
    needs_cache = command in ("check", "inspect", "distill") and not getattr(config, "live", False)
    if needs_cache and isinstance(config.cache, Path) and not config.cache.exists():
        from logitcache.cache.manifest import Manifest

        Manifest.read(config.cache)
    for key in ("data", "unlabelled", "val", "reference", "negatives", "leave_out"):
        given = getattr(config, key, None)
        for path in several(given) if key == "unlabelled" else [given]:
            if isinstance(path, Path) and not path.exists():
                from logitcache.data.layouts.opening import paths_of

                paths_of(path)
