"""Which views a new cache gets, and how many of each image."""

from logitcache import console
from logitcache.config.commands import SaveConfig
from logitcache.config.recipe import DataFacts, Recipe
from logitcache.data import mirroring
from logitcache.errors import ConfigError
from logitcache.models import arithmetic, clips
from logitcache.models.formats import exported
from logitcache.models.teachers.cache_teachers import Teachers
from logitcache.runtime.devices import Compute
from logitcache.stages.save.teacher_trial import Trial

AUGMENTED_EPOCHS = 20


def with_fitted_clips(config: SaveConfig, teachers: Teachers, data: DataFacts) -> Teachers:
    """Teachers that take clips of any length get that of the files."""
    models = teachers.models
    if config.clip_seconds or not all(model.clip and model.any_length for model in models):
        return teachers
    seconds = clips.fitted_seconds(config.modality, data)
    return Teachers.of([clips.trained_for(model, config.modality, seconds, None) for model in models])


def recipe_for(config: SaveConfig, trial: Trial, data: DataFacts, compute: Compute) -> Recipe:
    """A dear teacher sees each image once and whole, unless augmented views were asked for, of it or of `save`."""
    teachers = trial.teachers
    notes, sizes = teachers.models[0].notes, [model.size for model in teachers.models if not model.hears]
    inherited = {key: value for key, value in notes.get("recipe", {}).items() if key not in notes.get("unasked", ())}
    keys_given = (config.given_recipe() | inherited).keys() - {"modality", "decode_size", "block_epochs"}
    is_open = config.augment == "auto" and not keys_given and config.epochs in (None, 1)
    if is_open and config.modality == "image" and not data.is_large and is_dear(teachers, compute):
        if trial.minds_mirroring(teachers.candidates(config, compute)[0]):  # a flipped view would get a wrong target
            console.say("Mirroring changes this teacher's answers, so it has to see the student's own views.")
        else:
            console.say("This teacher is dear, so it sees each image once, whole. `distill` draws its own crops.")
            config = config.model_copy(update={"augment": "plain"})
    if "hflip" not in keys_given and config.augment != "plain":
        inherited |= mirroring.recipe_keys(trial.samples, trial.roots)
    size = max(sizes or [teachers.models[0].size])
    recipe = config.resolve_recipe(data, size, inherited, [model.clip for model in teachers.models])
    require_new_views(recipe, config.epochs)
    return recipe


def is_dear(teachers: Teachers, compute: Compute) -> bool:
    files = [exported.runtime_of(model) for model in teachers.models if isinstance(model.module, exported.Network)]
    macs = teachers.work.macs + sum(file.metadata.get("macs") or 0 for file in files)
    return compute.device.type != "cuda" and macs >= arithmetic.DEAR_MACS


def default_epochs(recipe: Recipe) -> int:
    return 1 if recipe.is_plain else AUGMENTED_EPOCHS


def require_new_views(recipe: Recipe, epochs: int | None) -> None:
    if recipe.is_plain and (epochs or 0) > 1:
        raise ConfigError(
            "These views are plain, so a second epoch would repeat the first. `distill --epochs N` trains for longer. "
            "For augmented views, save another --cache with --set augment=mild."
        )
