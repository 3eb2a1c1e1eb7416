"""Which views a new cache gets, and how many of each image."""

from logitcache import console
from logitcache.config.commands import SaveConfig
from logitcache.config.recipe import DataFacts, Recipe
from logitcache.errors import ConfigError
from logitcache.models import arithmetic, clips
from logitcache.models.teachers import Teachers
from logitcache.runtime.devices import Compute

AUGMENTED_EPOCHS = 20
DEAR_MACS = 1e9  # for one view; several times what a small student's training step costs


def with_fitted_clips(config: SaveConfig, teachers: Teachers, data: DataFacts) -> Teachers:
    """Teachers that take clips of any length get that of the files."""
    models = teachers.models
    if config.clip_seconds or not all(model.clip and model.any_length for model in models):
        return teachers
    seconds = clips.fitted_seconds(config.modality, data)
    return Teachers.of([clips.trained_for(model, config.modality, seconds, None) for model in models])


def recipe_for(config: SaveConfig, teachers: Teachers, data: DataFacts, compute: Compute) -> Recipe:
    """A dear teacher sees each image once and whole, unless augmented views were asked for, of it or of `save`."""
    notes, sizes = teachers.models[0].notes, [model.size for model in teachers.models if not model.hears]
    inherited = {key: value for key, value in notes.get("recipe", {}).items() if key not in notes.get("chosen", ())}
    keys_given = (config.given_recipe() | inherited).keys() - {"modality", "decode_size", "block_epochs"}
    is_open = config.augment == "auto" and not keys_given and config.epochs in (None, 1)
    if is_open and config.modality == "image" and not data.is_large and _is_dear(teachers, compute):
        console.say("This teacher is dear, so it sees each image once, whole. `distill` draws its own crops.")
        config = config.model_copy(update={"augment": "plain"})
    size = max(sizes or [teachers.models[0].size])
    recipe = config.resolve_recipe(data, size, inherited, [model.clip for model in teachers.models])
    require_new_views(recipe, config.epochs)
    return recipe


def _is_dear(teachers: Teachers, compute: Compute) -> bool:
    return compute.device.type != "cuda" and arithmetic.work_of(teachers.models).macs >= DEAR_MACS


def default_epochs(recipe: Recipe) -> int:
    return 1 if recipe.is_plain else AUGMENTED_EPOCHS


def require_new_views(recipe: Recipe, epochs: int | None) -> None:
    if recipe.is_plain and (epochs or 0) > 1:
        raise ConfigError(
            "These views are plain, so a second epoch would repeat the first. `distill --epochs N` trains for longer. "
            "For augmented views, save another --cache with --set augment=mild."
        )
