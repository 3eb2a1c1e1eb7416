"""Writes config.md from the settings' own docstrings: python docs/make_config.py"""

import json
from pathlib import Path

from logitcache.config.commands import COMMANDS
from logitcache.config.presets import shipped
from logitcache.config.recipe import OPERATIONS, SMALL_IMAGE_RECIPE, SMALL_IMAGE_SIDE, STYLES

INTRODUCTION = f"""# Settings

Every key below can be set in a preset (`-c FILE` or `-c NAME`), with `--set key=value`, or as an argument of a
config class in [Python](python.md). The order is defaults, then presets (the later wins), then `--set`, then flags.
`--set model_kwargs.drop_rate=0.1` sets one entry of a mapping, and presets merge theirs.
An unknown key is an error.

```yaml
hflip: 0          # shared: used by every command that has the key
save:
  epochs: 24
distill:          # a section overrides the shared keys for its command
  epochs: 48
  lr: 1e-3
```

The shipped presets are {", ".join(f"`{name}`" for name in sorted(shipped()))}.
Each starts with its commands, and says whether its result was measured.

## The recipe

The keys from `scale` to `block_epochs` are the recipe, which a cache freezes. A recipe key that you do not set comes
from the existing cache, else from what was given to a teacher made by `train`, else from the [style](defaults.md#views)
that `augment` names. The tables have the values of `strong`. Those of `mild` differ in
{", ".join(f"`{k}: {json.dumps(v)}`" for k, v in STYLES["mild"].items())}.
Images whose median short side is at most {SMALL_IMAGE_SIDE} px get
{", ".join(f"`{k}: {json.dumps(v)}`" for k, v in SMALL_IMAGE_RECIPE.items())}.

The operations for `aa_ops` are {", ".join(f"`{name}`" for name in OPERATIONS)}.
They differ from timm's in three ways that keep a view independent of the model: uncovered corners are grey (128),
`posterize` keeps at least one bit, and erased boxes show a fixed noise picture.
"""


def text() -> str:
    users: dict[tuple[str, str, str], list[str]] = {}
    for command, config in COMMANDS.items():
        for key, field in config.model_fields.items():
            default = None if field.is_required() else field.get_default(call_default_factory=True)
            shown = "all" if key == "aa_ops" else "" if default in (None, (), {}) else json.dumps(default, default=str)
            shown = f"`{shown.strip(chr(34))}`" if shown else "required" * field.is_required()
            users.setdefault((key, shown, field.description or ""), []).append(command)
    tables: dict[str, list[str]] = {}
    for (key, shown, meaning), commands in users.items():
        tables.setdefault(", ".join(commands), []).append(f"| `{key}` | {shown} | {meaning} |\n")
    order = sorted(tables, key=lambda commands: -commands.count(","))
    head = "| key | default | meaning |\n|---|---|---|\n"
    return INTRODUCTION + "".join(f"\n## Keys of {commands}\n\n{head}{''.join(tables[commands])}" for commands in order)


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(text())
